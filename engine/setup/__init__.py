"""Builds a trainer's core from its arguments and its config. Nothing here runs during a step."""
