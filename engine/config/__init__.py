"""Reading, merging and validating configs. Start with `loading.load_config`. `schema.py` lists the keys."""
