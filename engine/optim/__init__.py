"""Optimizers, their schedules, and the update."""
