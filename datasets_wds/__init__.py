"""Reads the tars: by offset for training, in order for everything else."""
