"""The parts of a trainer state that take more than a `state_dict`. `training/state.py` lists them all."""
