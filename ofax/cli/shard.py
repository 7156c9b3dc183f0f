"""Turns a dataset's raw files into WebDataset shards, in OUT/TASK."""

import argparse
import sys

from ofax.cli.arguments import keywords
from ofax.cli.flags import add_flags
from ofax.common.console import show
from ofax.common.imports import import_without
from ofax.jobs.settings import Sharding
from ofax.jobs.shard import shard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Sharding)


def run(arguments: argparse.Namespace) -> None:
    if "torch" not in sys.modules:  # It costs seconds and half a gigabyte, and writing needs none.
        import_without("webdataset", "torch")
    show(shard(**keywords(arguments)).describe())
