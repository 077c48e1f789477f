"""Between live objects and a snapshot: weights, optimizers, and the layout of the trainer state."""
