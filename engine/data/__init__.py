"""Batches whose order and randomness are a function of the seed and the position, so that a resume repeats them.

Start with `feed.py`, the interface that the loop reads from. `source.py` describes the user's data. `indexed.py` feeds
from a map-style dataset, in the order of `batch_plan.py`, and `stream.py` from an iterable one.
"""
