"""`make chaos`: the GPT job on two ranks, through one fault of each kind."""
