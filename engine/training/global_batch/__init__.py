"""What a run with `global_batch_size` does otherwise than a plain one. `dealer.py` is the place to begin."""
