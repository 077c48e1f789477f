"""Which checkpoints a run has, in its folders and its mirror: finding, naming, committing and pruning them."""
