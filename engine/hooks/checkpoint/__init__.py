"""The hooks that decide when to save and what to load."""
