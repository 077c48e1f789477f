"""The ways in which gradients are added up over a window and over the ranks. `sums.py` has the interface."""
