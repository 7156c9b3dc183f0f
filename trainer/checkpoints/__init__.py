"""Writing checkpoints, finding the newest whole one, and resuming from it."""
