"""What each job other than training is told. Its flags and its keywords both come from here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from ofax.common.config import Config, Takes
from ofax.errors import OfaxError
from ofax.evaluation.settings import ONE_OR_SEVERAL, Deciding, Scoring
from ofax.models.options import (
    LOCATION,
    Asking,
    Caching,
    FixedDecoding,
    Loading,
    ModelChoice,
    Opening,
)
from ofax.readers.fields import RowReader
from ofax.readers.fields.evidence import FORMATS_IN_WORDS, BoxFormat
from ofax.tasks import TASKS
from sharding.agreement import Conflicts

Split = Literal["train", "val", "test"]
_REPEATED = {"action": "append", "nargs": None}
_DATA = "The --out of `ofax shard`, or its address."


def _as_renames(given: Any) -> Any:
    """The command has a FIELD=NAME for each. A field that is named again has several columns."""
    if not isinstance(given, list):
        return given
    renames: dict[str, list[str]] = {}
    for text in given:
        field, _, name = map(str.strip, text.partition("="))
        if not (field and name):
            raise OfaxError(f"--column takes FIELD=NAME, and not {text!r}.")
        renames.setdefault(field.lower().replace("-", "_"), []).append(name)
    return renames


class Renaming(Config):
    """Your table."""

    column: Annotated[
        dict[str, str | list[str]] | None,
        BeforeValidator(_as_renames),
        Takes("Mapping[str, str | Sequence[str]]", _REPEATED | {"metavar": "FIELD=NAME"}),
    ] = None
    """Which column of your table is the image, question, answer, ...; may be repeated. Several
    columns for the image, or for the choices, make one list."""


class Showing(Renaming):
    """What the model sees of your table."""

    images: Annotated[Any, Takes("Location | Iterable[Location]", _REPEATED)] = None
    """A folder or zip of the pictures; may be repeated. Default: beside the table."""

    ignore_column: Annotated[Any, Takes("Collection[str]", _REPEATED)] = ()
    """Keep this column, and never show it to the model; may be repeated."""

    optional_pictures: bool = False
    """A row may have no picture."""

    def reader(self, fields: Sequence[str], box_format: str | None = None) -> RowReader:
        return RowReader(
            fields,
            self.column,
            ignored=self.ignore_column,
            optional_pictures=self.optional_pictures,
            box_format=box_format,
        )


class Boxing(Config):
    """Your boxes."""

    box_format: BoxFormat | None = Field(
        None,
        description="What the four numbers of a box in the column evidence are. Default: corners "
        f"in pixels; {FORMATS_IN_WORDS}.",
    )


class Sharding(Showing, Boxing):
    """What is sharded, and where to."""

    task: str = Field(description=f"{', '.join(TASKS)}, combined, or a name of your own.")

    source: Annotated[Any, Takes("Location | Iterable[Any]", _REPEATED)]
    """A raw file or folder; may be repeated. For combined, a folder per task. For a table of your
    own, also a Hugging Face dataset's id."""

    out: Annotated[str, LOCATION]
    """The folder for the shards, which is training's --data."""

    split: Split | None = None
    """Put every row in this split, whatever its file is called."""

    skip_bad: bool = False
    """Leave out, and list, rows whose image is missing or damaged."""

    add: bool = False
    """Keep the task's rows, and add these. A row with a known id, or that asks the same as an
    earlier one, replaces it."""

    let_go: bool = Field(False, alias="replace")
    """The task's earlier rows may go."""

    conflicts: Conflicts | None = None
    """Which to keep, of rows that ask the same and have different answers."""

    workers: PositiveInt | None = None
    """Threads. Default: one per core, up to 16."""

    shard_mb: PositiveInt = 256
    """The size at which a tar ends."""


class Predicting(Asking, Showing):
    """What is asked."""

    task: str | None = None
    """vqax, esnlive, vcr, or your own. Default: the one of the model's that the row fits."""

    answer: str | None = None
    """Explain this answer, in place of the model's own."""

    input: Path | None = None
    """Answer each row of this table, or each picture in this folder. One without a question is
    asked all that the model knows, or --text."""

    out: Path | None = None
    """Where its rows and answers go: .csv or .jsonl."""


class Correcting(Showing, Boxing):
    """What is reviewed, and where the decisions go."""

    out: Path | None = None
    """A .jsonl table, for `shard --add`. The same command goes on with it. Default:
    corrections.jsonl, beside the rows."""

    data: Annotated[str | None, LOCATION] = None
    """The task's shards. Rows about their val and test pictures are then answered blind, also if
    the table has no column split."""


class Generating(Asking):
    """Which rows are answered."""

    data: Annotated[str, LOCATION] = Field(description=_DATA)

    task: str
    """One task, several as in vqax,mine, or combined."""

    out: Path
    """The folder for the results."""

    ranks: PositiveInt = 1
    """Processes, one per GPU."""

    def without_review(self) -> Self:
        """Saved predictions are not marked, since they also serve any other --min-confidence."""
        return self.model_copy(update={"min_confidence": None})


class Evaluating(Generating, Scoring, Deciding):
    """What is evaluated."""

    split: Split
    """Which rows."""

    limit: PositiveInt | None = None
    """Only so many of each task's first rows, for a quick look."""


class Labelling(Generating):
    """Which labels are kept."""

    judge: Annotated[str | None, LOCATION] = None
    """Keep a label only if this model finds it true of the picture. It may be openai:NAME."""

    min_judged: Annotated[float, Field(ge=0, le=100)] = 50
    """The least rating to keep."""

    @model_validator(mode="after")
    def _ratings_need_a_judge(self) -> Self:
        if "min_judged" in self.model_fields_set and not self.judge:
            raise OfaxError("--min-judged needs --judge MODEL.")
        return self


class Comparing(Scoring, Renaming, Boxing):
    """Where the right answers are."""

    data: Annotated[str | None, LOCATION] = None
    """Shards with the right answers. They win over any in the file."""

    task: str | None = None
    """Only this task. For a table, the task whose rules score it."""

    split: Split | None = None
    """Only the rows of this split."""

    predicted_box_format: Annotated[
        tuple[BoxFormat, ...],
        ONE_OR_SEVERAL,
        Takes("str | Sequence[str]", _REPEATED | {"metavar": "FORMAT"}),
    ] = ()
    """As --box-format, for the column predicted_evidence. Give it once for each system."""


class Rescoring(Comparing, Deciding):
    """All the settings of `score`."""


class Auditing(Config):
    """What is audited."""

    data: Annotated[str, LOCATION] = Field(description=_DATA)

    task: str | None = None
    """Only these tasks. Default: all that are there."""


class DataAudit(Auditing):
    """What is done with the rows that are found."""

    write_ids: Path | None = None
    """List them in this file, for training's --exclude."""


class BiasAudit(DataAudit):
    """Whose explanations are screened."""

    predictions: Path | None = None
    """A model's outputs, to compare with the references."""

    split: Split | None = None
    """Default: train, or the predictions' own."""


class LabelAudit(Auditing, Caching):
    """The models that judge the labels."""

    model: Annotated[str, LOCATION]
    """A run or its model, or a model to start from. Each fold starts from where that run did."""

    out: Path | None = None
    """The folder for labels.json. Default: RUN/audit/TASK-labels."""

    folds: Annotated[int, Field(ge=2, le=20)] = 3
    """A model is trained for each, without that share of the pictures."""

    config: Path | None = None
    """A TOML or JSON file of settings for those runs. Default: ofax chooses them."""

    ranks: PositiveInt = 1
    """Processes of each run, one per GPU."""


class FaithfulnessAudit(Auditing, Loading, FixedDecoding):
    """The tests."""

    out: Path
    """The folder for faithfulness.html and faithfulness.json."""

    split: Split = "val"
    """Which rows."""

    examples: PositiveInt = 300
    """Drawn from each task."""

    occluded: PositiveInt = 40
    """Of those, how many get heat maps."""

    drawing_seed: int = Field(0, alias="seed")
    """Decides the examples and the changes."""


class Exporting(ModelChoice, Opening):
    """What is written."""

    out: Path
    """A new or empty folder."""

    dtype: Literal["fp32", "bf16"] = "fp32"
    """Of the weights."""

    adapter: bool = False
    """Only the LoRA adapters, as PEFT opens them."""
