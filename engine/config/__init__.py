"""Reading, merging and validating configs."""
