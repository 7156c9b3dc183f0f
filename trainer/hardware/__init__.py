"""Fits a run to its hardware: the memory plan, the trial on the device, compiling, the dry run."""
