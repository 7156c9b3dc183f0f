"""The one training loop, on the DeepSpeed engine."""
