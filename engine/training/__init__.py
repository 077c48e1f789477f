"""The core: the loop, the step, the state of a run, and how that state is saved and restored."""
