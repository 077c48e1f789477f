"""`engine replay`: any past step again, under a close look."""
