"""Importing a library without one of its optional companions."""

import importlib
import sys
from typing import Any


def import_without(library: str, companion: str) -> Any:
    """`library` then takes `companion` to be absent. Others may still import that."""
    modules: dict[str, Any] = sys.modules
    before, modules[companion] = modules.get(companion), None
    try:
        return importlib.import_module(library)
    finally:
        del modules[companion]
        if before:
            modules[companion] = before
