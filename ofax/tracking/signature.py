"""The columns and parameters of a registered model. MLflow drops any column that they lack."""

import base64
from typing import Any

from PIL import Image

from ofax.common.images import encode_image
from ofax.models.card import sample_row
from ofax.models.options import Decoding
from ofax.models.traits import Traits
from ofax.readers.fields.columns import QUESTION, SECOND_CHOICES, SPELLINGS, TO_ASK
from ofax.records import SAID, SAID_COLUMNS
from ofax.request import default_parameters

_TYPES: dict[type, str] = {bool: "boolean", int: "long", float: "double"}


def interface(traits: Traits) -> dict[str, Any]:
    """The signature, and an example of an input."""
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType

    has_one_picture = traits.inputs.fewest_pictures == traits.inputs.most_pictures == 1
    kinds: dict[str, Any] = {"task": "string", "text": "string"}
    kinds["image"] = "binary" if has_one_picture else AnyType()
    kinds |= {name: AnyType() for name in _column_names(traits) if name not in kinds}
    asked = Schema([ColSpec(kind, name, required=False) for name, kind in kinds.items()])
    said = Schema([ColSpec(_TYPES.get(SAID[name], "string"), name) for name in SAID_COLUMNS])
    defaults = default_parameters(Decoding.parse(traits.decoding))
    params = [ParamSpec(name, _TYPES[type(value)], value) for name, value in defaults.items()]
    return {
        "signature": ModelSignature(asked, said, ParamSchema(params)),
        "input_example": pd.DataFrame([_example(traits, has_one_picture)]),
    }


def _column_names(traits: Traits) -> list[str]:
    """Other doors take a name in any letter case. Here each spelling must be listed."""
    usual = [n for field in TO_ASK for n in (*SPELLINGS[field], *SECOND_CHOICES.get(field, ()))]
    taught = [
        name
        for lesson in traits.lessons.values()
        for field in TO_ASK
        for name in lesson.column.get(field, ())
    ]
    cased = [spell(name) for name in (*QUESTION, *taught) for spell in (str.lower, str.title)]
    return [*taught, *(name.replace(" ", "_") for name in usual), *"ABCDEFGHIJ", *cased]


def _example(traits: Traits, has_one_picture: bool) -> dict[str, Any]:
    row = sample_row(traits, (*traits.trained_tasks, "vqax")[0])
    picture = encode_image(Image.new("RGB", (32, 32), "red"))
    listed = [base64.b64encode(picture).decode()] * len(row.pictures)
    cells = {"task": row.task, "text": row.question, "context": row.context}
    cells["choices"] = " | ".join(row.choices)
    filled = {name: cell for name, cell in cells.items() if cell}
    return filled | {"image": picture if has_one_picture else listed}
