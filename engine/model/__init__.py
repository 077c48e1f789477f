"""The modules of a run: how they are built, placed on the ranks, and called."""
