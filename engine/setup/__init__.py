"""Builds a trainer's parts from its arguments and its config. Nothing here runs during a step."""
