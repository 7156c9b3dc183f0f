"""Published test scores, as the OFA-X paper tabulates them: METEOR, BERTScore and accuracy."""

from ofax.common.console import figure
from ofax.evaluation.reporting.formats import Table
from ofax.evaluation.reporting.notes import describe_gap
from ofax.results import Scores

FULL_TEST_ROWS = {"vqax": 1_968, "esnlive": 14_740, "vcr": 26_534}

_PUBLISHED: dict[str, dict[str, tuple[float, float, float | None]]] = {
    "e-UG": {"vqax": (22.1, 87.0, 80.5), "esnlive": (19.6, 81.7, 79.5), "vcr": (22.5, 79.0, 69.8)},
    "NLX-GPT": {
        "vqax": (23.1, 86.9, 83.0),
        "esnlive": (18.8, 80.8, 73.9),
        "vcr": (26.4, 80.3, None),
    },
    "OFA-X": {"vqax": (24.5, 87.2, 91.2), "esnlive": (18.6, 80.9, 80.9), "vcr": (12.2, 79.8, 71.2)},
    "OFA-X multi-task": {
        "vqax": (23.1, 86.8, 92.6),
        "esnlive": (17.9, 80.3, 78.9),
        "vcr": (11.3, 79.3, 62.0),
    },
}

CAVEAT = (
    "The published rows are as Table 2 of the OFA-X paper prints them, and each follows its own "
    "paper's protocol. VCR's explanation scores cannot be compared between them: the METEOR of "
    "e-UG and NLX-GPT there may be their ROUGE-L."
)


def published_tables(scores: Scores, split: str) -> list[Table]:
    """One table for each task that was scored on its whole official test set."""
    tables = []
    for task, result in scores["tasks"].items():
        if split == "test" and result["rows"] == FULL_TEST_ROWS.get(task):
            rows = [[name, *map(figure, own[task])] for name, own in _PUBLISHED.items()]
            ours = [*map(result["filtered"].get, ("meteor", "bertscore")), result["accuracy"]]
            rows.append([f"This model, protocol {scores['protocol']}", *map(figure, ours)])
            caption = f"{task} beside published results, filtered"
            gap = describe_gap(result["accuracies"]["soft"], result["accuracies"]["lenient"])
            caption += f". This model scores {gap}" if gap else ""
            tables.append(Table(caption, ["system", "METEOR", "BERTScore", "accuracy"], rows))
    return tables
