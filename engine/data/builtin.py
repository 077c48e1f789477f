"""Registers the built-in datasets."""

from . import mixture, tokens

__all__ = ["mixture", "tokens"]
