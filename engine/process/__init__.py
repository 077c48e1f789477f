"""The threads and child processes that work beside training."""
