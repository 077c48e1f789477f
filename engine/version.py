"""The version, which the package's metadata and each manifest take from here."""

__version__ = "0.2.0"
