"""Trains a LightningModule as it is.

All of it is written against the public interface, as a user's subclass would be, and it does not import Lightning.
Begin with `trainer.py`, and then `hook.py`, which calls the module's hooks.
"""

from .trainer import LightningTrainer

__all__ = ["LightningTrainer"]
