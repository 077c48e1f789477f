"""For tools that look for a setup.py. The metadata lives in pyproject.toml."""

from setuptools import setup

setup()
