"""What the trainer and its checkpoints cost, beside other libraries. Run it as `python -m tools.bench`."""

import os

# Read when the libraries are imported. The chat rows download their model, and nothing else is to be sent.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
# One GPU, or the Hugging Face Trainer would spread each batch over all of them.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
