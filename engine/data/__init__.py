"""Batches whose order and randomness are a function of the seed and the position."""
