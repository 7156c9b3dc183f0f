"""The types of the results. Each is a plain dictionary, as `--json` prints it.

Scores run from 0 to 100. None stands for a figure that was not measured.
"""

from typing import Any, Generic, Literal, NotRequired, TypedDict, TypeVar

T = TypeVar("T")
Interval = list[float] | None
"""The bounds of a 95% interval."""
View = Literal["filtered", "unfiltered", "scaled"]
VIEWS: tuple[View, ...] = ("filtered", "unfiltered", "scaled")

NOT_ASKED = "It was not asked for."
NO_EXPLANATIONS = "The rows hold no explanations."
NO_REFERENCES = "No column holds references. If one does, name it: --column explanation=NAME."


class Figures(TypedDict, Generic[T]):
    """The layout that estimates, their intervals and their spreads share."""

    accuracy: T
    accuracies: dict[str, T]
    """soft, any, majority and lenient."""
    filtered: dict[str, T]
    """By the metric's name, over the rows that were answered rightly."""
    unfiltered: dict[str, T]
    scaled: dict[str, T]
    """The unfiltered score times the share of right answers."""
    calibration: NotRequired[dict[str, T]]


class Estimates(Figures[float | None]):
    intervals: Figures[Interval]


class Label(TypedDict):
    precision: float
    recall: float
    f1: float
    rows: int


class Threshold(TypedDict):
    target: float
    confidence: float | None
    coverage: float
    accuracy: float | None
    reason: NotRequired[str]


class Slice(TypedDict):
    accuracy: float | None
    rows: int
    interval: Interval
    unfiltered: dict[str, float | None]
    threshold: NotRequired[Threshold]


class Review(TypedDict):
    min_confidence: float
    rows: int
    coverage: float
    accuracy: float | None


class Decisions(TypedDict, total=False):
    labels: dict[str, Label]
    """By answer, where answers come from one set."""
    confusion: dict[str, dict[str, int]]
    """Rows, by the right answer and then by the one that was given."""
    by: dict[str, dict[str, Slice]]
    """By column and value."""
    threshold: Threshold
    review: Review


class Flattering(TypedDict, total=False):
    """What may make a task's figures too good."""

    pictures_in_train: int
    labels_changed: int
    """In a review."""
    labels_not_blind: int
    """Their reviewer had seen a model's answer."""


class Templates(TypedDict, total=False):
    templates: int
    """How many different references there are, if they are few and recur."""


Verdict = Literal["ahead", "no_better", "too_few_rows"]


class Lead(TypedDict):
    rows: int
    accuracy: float
    """That of guessing."""
    lead: float
    interval: Interval
    ahead: bool
    """The lead's interval is above zero."""
    verdict: Verdict


class QuestionLead(Lead):
    question: str


class Guess(Lead):
    looks: int
    """The validations that the interval allows for."""
    from_train: bool
    """If not, the scored rows' own commonest answers are the guesses."""
    questions: NotRequired[list[QuestionLead]]


class BoxFigure(TypedDict):
    value: float | None
    interval: Interval
    floor: float | None
    """What a fixed box gets."""
    ahead: bool
    """The interval of the lead over that is above zero."""


class BoxFigures(TypedDict):
    rows: int
    """Those whose evidence is known."""
    true_boxes: int
    predicted_boxes: int
    pointing: BoxFigure
    boxes_found: BoxFigure


class QuestionBoxes(BoxFigures):
    question: str


class BoxScores(BoxFigures):
    broken: int
    questions: NotRequired[list[QuestionBoxes]]


class Boxes(TypedDict, total=False):
    boxes: BoxScores


class TaskScores(Estimates, Decisions, Flattering, Templates, Boxes):
    guess: Guess | None
    rows: int
    unlabelled: int
    cut: int
    explained: int
    kept: int
    images: int
    references_per_row: float
    by_character: bool
    majority_ties: int
    unexplained: int
    not_a_choice: int
    untaught_full_stops: int
    selection_score: NotRequired[float | None]


class Method(TypedDict):
    accuracy: str
    filter: str
    tokens: str
    bertscore: str
    bootstrap_samples: int
    untuned: NotRequired[bool]
    """The protocol is lenient because a model was not tuned on its task."""
    judge: NotRequired[str]


class Scored(TypedDict):
    format_version: int
    protocol: str
    method: Method
    missing: dict[str, str]
    """Why a metric did not run."""
    withheld: dict[str, str]
    """Why a view cannot be computed from these rows."""


class Scores(Scored):
    decoding: str | None
    tasks: dict[str, TaskScores]
    combined: NotRequired[Estimates]
    """The mean over the tasks."""
    limit: NotRequired[int]
    rows_absent: NotRequired[int]
    data: NotRequired[dict[str, str]]
    """In scores.json, each task's fingerprint. That also has the `split`."""
    split: NotRequired[str]


class Difference(TypedDict):
    first: float | None
    second: float | None
    difference: float | None
    interval: Interval


class TaskComparison(Flattering):
    rows: int
    rows_both_right: int
    guess: dict[str, Guess | None]
    """For the first and for the second."""
    accuracy: Difference
    soft_accuracy: Difference
    lenient_accuracy: Difference
    filtered: dict[str, Difference]
    unfiltered: dict[str, Difference]
    scaled: dict[str, Difference]
    both_right: dict[str, Difference]


class Comparison(Scored):
    decoding: dict[str, str | None]
    tasks: dict[str, TaskComparison]
    seeds: dict[str, int]
    """How many runs each side has."""
    warnings: list[str]
    notes: list[str]


class Spread(TypedDict):
    mean: float | None
    sd: float | None
    runs: int


class SystemScores(Figures[Spread], Flattering):
    protocol: str
    decoding: str | None
    rows: int
    guess: Guess | None
    same_rows: bool
    """If not, only the rows that all runs hold were scored."""
    untuned: bool
    judge: NotRequired[str]


Systems = dict[str, dict[str, SystemScores]]
"""By system and task."""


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
    task_loss: NotRequired[dict[str, float | None]]
    examples: dict[str, int]
    examples_per_second: float
    data_wait: float
    time: float
    mfu: NotRequired[float]
    skipped: NotRequired[bool]
    reward: NotRequired[float]
    rewards: NotRequired[dict[str, float | None]]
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
    looks: NotRequired[int]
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
