"""Data that has no index. `feed.py` keeps its position, and `reader.py` reads it, in a worker or in the process."""
