"""Metrics, and the one comparison of their values."""
