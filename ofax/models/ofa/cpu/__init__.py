"""Quicker routes to the same results on a CPU. `kernels.on_plain_cpu` is the one switch for all
of them, and tests/models/test_kernels.py sets each against the plain formula.
"""
