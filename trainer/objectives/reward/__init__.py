"""Training on rewards: the settings, what a sampled output earns, and the self-critical loss."""
