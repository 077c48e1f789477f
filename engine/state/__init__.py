"""Finds the state in ordinary Python objects, and copies it so that it can be put back."""
