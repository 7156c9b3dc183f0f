"""The words that go with a table: how its figures were made, and why any is absent."""

from collections.abc import Mapping
from typing import Any

from ofax.evaluation.metrics import METRICS
from ofax.results import NOT_ASKED, Flattering, Scored

LENIENCY = (
    'Lenient accuracy forgives case, punctuation and articles, as in "Baseball." for "baseball". '
    "Where it is higher, strict accuracy and the filtered view measure spelling too."
)
_FLATTERING = {
    "pictures_in_train": "pictures are also in train",
    "labels_changed": "labels were changed in a review",
    "labels_not_blind": "labels were given with a model's answer in sight",
}


def name_protocol(protocol: str, *, untuned: bool) -> str:
    return f"protocol {protocol}" + (", for a model that was not tuned on this" if untuned else "")


def describe_gap(strict: float | None, lenient: float | None) -> str | None:
    """Says so if the spelling of answers costs a point or more."""
    if strict is None or lenient is None or lenient - strict < 1:
        return None
    return f"{strict:.1f} strictly and {lenient:.1f} leniently"


def describe_judge(model: str) -> str:
    return f"The figures of judge are model-judged, by {model}, from 0 to 100. No person gave them."


def describe_method(result: Scored) -> list[str]:
    method = result["method"]
    judge = f" {describe_judge(method['judge'])}" if "judge" in method else ""
    was_left_out = result["missing"].get("bertscore") == NOT_ASKED
    bertscore = "" if was_left_out else f", BERTScore from {method['bertscore']}"
    return [
        f"Protocol {result['protocol']}: {method['accuracy']} accuracy, {method['filter']} filter, "
        f"{method['tokens']} text{bertscore}.{judge}",
        *describe_unavailable(result["missing"], result["protocol"]),
        *_describe_withheld(result["withheld"]),
    ]


def _describe_withheld(withheld: Mapping[str, str]) -> list[str]:
    parts: dict[str, list[str]] = {}
    for part, reason in withheld.items():
        parts.setdefault(reason, []).append(part)
    return [f"No {' or '.join(group)} figures. {reason}" for reason, group in parts.items()]


def describe_unavailable(missing: Mapping[str, str], protocol: str = "") -> list[str]:
    """Few installations have SPICE, and only e-ViL's selection score needs it."""
    was_named = NOT_ASKED in missing.values()
    names: dict[str, list[str]] = {}
    for name, reason in missing.items():
        if reason != NOT_ASKED and (name != "spice" or was_named or protocol == "evil"):
            names.setdefault(reason, []).append(METRICS[name].label)
    return [f"{', '.join(group)} did not run. {reason}" for reason, group in names.items()]


def flattering_counts(result: Flattering) -> dict[str, Any]:
    return {name: result.get(name) for name in _FLATTERING if name in result}


def describe_flattering(tasks: Mapping[str, Flattering]) -> str:
    """To end a caption with."""
    return "".join(
        f". {count:,} of these {task} {_FLATTERING[name]}"
        for task, result in tasks.items()
        for name, count in flattering_counts(result).items()
    )
