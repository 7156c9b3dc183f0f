"""Writes ofax/keywords.py from the settings: `make docs`."""

from ofax.common.config import Config, Fields
from ofax.common.signatures import type_name
from ofax.jobs.settings import Evaluating, Exporting, Labelling, Rescoring, Sharding
from ofax.models.options import Caching, FixedDecoding, Opening
from trainer.settings.config import TrainConfig
from tuning.settings import AXES, SweepConfig

_HEAD = '''\
"""The keywords of the Python functions, for editors and mypy. `make docs` writes this file."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from ofax.measures import Function, Measures

Location = str | os.PathLike[str]
"""A path, or where the setting takes one, an address or a name."""
'''
_WIDTH = 100
"""The formatter's."""


def _typed_dict(name: str, bases: list[str], fields: Fields) -> str:
    lines = [f"class {name}({', '.join(bases or ['TypedDict'])}, total=False):"]
    for keyword, field in fields.items():
        kind = type_name(field).replace("'", '"')
        if keyword != "model":  # Each function names that itself.
            kind = f"Required[{kind}]" if field.is_required() else kind
            line = f"    {keyword}: {kind}"
            lines.append(
                line if len(line) <= _WIDTH else f"    {keyword}: (\n        {kind}\n    )"
            )
    return "\n".join(lines if lines[1:] else [*lines, "    pass"]) + "\n"


def _add_with_bases(group: type[Config], classes: dict[str, str]) -> str:
    name = f"{group.__name__}Keywords"
    bases = [base for base in group.__bases__ if issubclass(base, Config) and base is not Config]
    names = [_add_with_bases(base, classes) for base in bases]
    classes[name] = _typed_dict(name, names, group.own_fields())
    return name


def keywords() -> str:
    classes: dict[str, str] = {}
    for job in (Sharding, Evaluating, Labelling, Rescoring, Exporting):
        _add_with_bases(job, classes)
    shared: list[type[Config]] = [Opening, FixedDecoding, Caching]
    taken = {"task", "data", "out", *AXES, *(name for group in shared for name in group.fields())}
    training = TrainConfig.fields()
    others = {name: field for name, field in training.items() if name not in taken}
    of_training = [
        _typed_dict("_RunKeywords", [f"{group.__name__}Keywords" for group in shared], others),
        _typed_dict("TrainKeywords", ["_RunKeywords"], {name: training[name] for name in AXES}),
        _typed_dict("SweepKeywords", ["_RunKeywords"], SweepConfig.fields()),
    ]
    return "\n\n".join([_HEAD, *classes.values(), *of_training])


if __name__ == "__main__":
    print(keywords(), end="")
