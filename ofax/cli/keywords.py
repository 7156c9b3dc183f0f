"""Writes ofax/keywords.py from the settings: `make docs`."""

import textwrap
from collections.abc import Collection

from ofax.common.config import Fields
from ofax.common.doors import without_flags
from ofax.common.signatures import describe, type_name
from ofax.models.options import Caching, Decoding, ModelChoice, Opening
from trainer.settings.config import TrainConfig
from tuning.settings import AXES, SweepConfig

_HEAD = '''\
"""The keywords of the Python functions, for editors and mypy. `make docs` writes this file."""

import os
from typing import Literal, TypedDict

from ofax.measures import Measures

Location = str | os.PathLike[str]
"""A path, or where the setting takes one, an address or a name."""
'''


def _typed_dict(name: str, base: str, fields: Fields, without: Collection[str] = ()) -> str:
    lines = [f"class {name}({base}, total=False):"]
    for keyword, field in fields.items():
        if keyword not in without:
            text = without_flags(describe(field)).replace('"', "'")
            lines.append(f"    {keyword}: {type_name(field)}".replace("'", '"'))
            lines += (f"    {line}" for line in textwrap.wrap(f'"""{text}"""', 96))
    return "\n".join(lines) + "\n"


def keywords() -> str:
    training = TrainConfig.fields()
    axes = {name: training[name] for name in AXES}
    named = ("task", "data", "model", "out")
    classes = [
        _typed_dict("DecodingKeywords", "TypedDict", Decoding.fields()),
        _typed_dict("OpeningKeywords", "TypedDict", Opening.fields()),
        _typed_dict("ExportKeywords", "OpeningKeywords", ModelChoice.fields(), named),
        _typed_dict("AskingKeywords", "OpeningKeywords, DecodingKeywords", Caching.fields()),
        _typed_dict("_RunKeywords", "TypedDict", training, (*named, *axes)),
        _typed_dict("TrainKeywords", "_RunKeywords", axes),
        _typed_dict("SweepKeywords", "_RunKeywords", SweepConfig.fields()),
    ]
    return "\n\n".join([_HEAD, *classes])


if __name__ == "__main__":
    print(keywords(), end="")
