"""Several ranks: joining them, talking among them, and sharing the model."""
