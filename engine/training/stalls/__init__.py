"""Ends a run that makes no progress, and says where each rank is."""
