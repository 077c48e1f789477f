"""Registers the built-in models and datasets. None imports its library before it is built."""

from ..data import mixture, tokens
from . import causal_lm
from .chat import dataset

__all__ = ["causal_lm", "dataset", "mixture", "tokens"]
