"""The types of the results. Each is a plain dictionary, as `--json` prints it.

Scores run from 0 to 100. None stands for a figure that was not measured.
"""

from typing import Any, NotRequired, TypedDict

Figures = dict[str, float | None]
"""By the metric's name."""


class TaskScores(TypedDict):
    rows: int
    accuracy: float | None
    accuracies: Figures
    """soft, any, majority and lenient."""
    filtered: Figures
    """Over the rows that were answered rightly."""
    unfiltered: Figures
    scaled: Figures
    """The unfiltered score times the share of right answers."""
    calibration: NotRequired[Figures]
    labels: NotRequired[dict[str, dict[str, float]]]
    """Each answer's precision, recall, f1 and rows, where answers come from one set."""
    confusion: NotRequired[dict[str, dict[str, int]]]
    """Rows, by the right answer and then by the one that was given."""
    by: NotRequired[dict[str, dict[str, dict[str, Any]]]]
    """By column and value: accuracy, rows, interval and unfiltered."""
    threshold: NotRequired[dict[str, Any]]
    review: NotRequired[dict[str, Any]]
    intervals: dict[str, Any]
    """Each figure's 95% interval, nested as the figures are."""
    unlabelled: int
    cut: int
    explained: int
    kept: int
    images: int
    references_per_row: float
    by_character: bool
    majority_ties: int
    untaught_full_stops: int
    selection_score: NotRequired[float | None]


class Scores(TypedDict):
    format_version: int
    protocol: str
    method: dict[str, Any]
    decoding: str | None
    tasks: dict[str, TaskScores]
    combined: NotRequired[dict[str, Any]]
    """The mean over the tasks."""
    missing: dict[str, str]
    """Why a metric did not run."""
    withheld: dict[str, str]
    """Why a view cannot be computed from these rows."""
    limit: NotRequired[int]
    rows_absent: NotRequired[int]


class Comparison(TypedDict):
    format_version: int
    protocol: str
    method: dict[str, Any]
    decoding: dict[str, str | None]
    tasks: dict[str, dict[str, Any]]
    """Each figure has `first`, `second`, `difference` and `interval`."""
    missing: dict[str, str]
    withheld: dict[str, str]
    seeds: dict[str, int]
    """How many runs each side has."""
    warnings: list[str]
    notes: list[str]


class TaskLabels(TypedDict):
    rows: int
    without_explanation: int
    labelled: int
    dropped: dict[str, int]


class Labels(TypedDict):
    labeller: str
    min_confidence: float
    tasks: dict[str, TaskLabels]
    judge: NotRequired[str]
    min_judged: NotRequired[float]


class StepLine(TypedDict):
    """A line of metrics.jsonl."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float
    task_loss: NotRequired[Figures]
    examples: dict[str, int]
    examples_per_second: float
    data_wait: float
    time: float
    mfu: NotRequired[float]
    skipped: NotRequired[bool]
    reward: NotRequired[float]
    rewards: NotRequired[Figures]
    output_tokens: NotRequired[float]
    flat_groups: NotRequired[float]
    samples: NotRequired[list[dict[str, Any]]]


class ValidationLine(TypedDict):
    """A line of validation.jsonl."""

    step: int
    split: NotRequired[str]
    score: float
    loss: float | None
    accuracy: float
    criterion: str
    tasks: dict[str, dict[str, Any]]
    temperatures: dict[str, float]
    seconds: float
    time: float


class Sweep(TypedDict):
    """The content of summary.json."""

    format_version: int
    metric: str
    best: dict[str, Any]
    """The best trial's settings and score. Its `run` is a folder in the sweep's."""
    trials: list[dict[str, Any]]
    settings: list[dict[str, Any]] | None
    examples_spent: int
    examples_without_asha: int
    mlflow_run_id: str | None
