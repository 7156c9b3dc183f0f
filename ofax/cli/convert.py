"""Turns a published checkpoint into a model folder, which loads offline and holds no pickle. It is
another name for `ofax export`.
"""

from ofax.cli.export import add_arguments, run

__all__ = ["add_arguments", "run"]
