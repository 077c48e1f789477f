"""The parts of the trainer: building, evaluating, saving and recording a run."""
