"""`engine check-resume`: trains a job three times for a few iterations, and compares the runs."""
