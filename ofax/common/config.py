"""The base of every settings class."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ofax.errors import OfaxError, abridge


class Config(BaseModel):
    """Frozen, and rejects unknown keys. A field's docstring becomes its line in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Self:
        """Validates `values`, blaming `origin` (a file, or the command line) for mistakes."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_describe(problem) for problem in error.errors()]
            raise OfaxError(f"Correct this in {origin}:{abridge(problems)}") from None

    def replace(self, **changes: Any) -> Self:
        return self.parse({**self.model_dump(), **changes}, "the settings")


def _describe(problem: Mapping[str, Any]) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"{name}: there is no such setting"
    if problem["type"] == "missing":
        return f"{name}: is missing"
    return f"{name}: {problem['msg']}, not {problem['input']!r:.80}"
