"""Saving and loading. It knows nothing of trainers or hooks, only of objects that have state."""
