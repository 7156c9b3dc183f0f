"""What a fresh install gets."""

import ast
import importlib.metadata
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OURS = PROJECT["tool"]["importlinter"]["root_packages"]
DECLARED = list(map(Requirement, PROJECT["project"]["dependencies"]))


def test_every_library_that_is_imported_is_declared():
    imported = set()
    for path in (path for package in OURS for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    declared = {canonicalize_name(requirement.name) for requirement in DECLARED}
    providers = importlib.metadata.packages_distributions()

    libraries = imported - sys.stdlib_module_names - {*OURS, "IPython"}  # Only inside a notebook.

    assert {
        name for name in libraries if not declared & set(map(canonicalize_name, providers[name]))
    } == set()


def test_the_recorded_versions_are_plain_pins_within_the_declared_ranges():
    pins = dict(
        line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:]
    )
    pins = {canonicalize_name(name): version for name, version in pins.items()}

    assert all(pins[canonicalize_name(each.name)] in each.specifier for each in DECLARED)
    assert not any("/" in version or "+" in version for version in pins.values())
