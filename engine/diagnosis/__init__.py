"""Short trials of a job in a scratch folder: `check-resume`, `replay`, `--dry-run` and `--overfit`."""
