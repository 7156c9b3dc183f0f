"""Checks data for leaks, skew and wrong labels, and explanations for bias and faithfulness."""

import argparse
from collections.abc import Iterator
from typing import Any

from ofax.cli.arguments import add_json, keywords, print_result
from ofax.cli.flags import add_flags
from ofax.common.config import Config
from ofax.common.console import figure, table, with_interval
from ofax.evaluation.reporting.formats import RENDERERS
from ofax.jobs.audit import audit, flagged
from ofax.jobs.settings import BiasAudit, DataAudit, FaithfulnessAudit, LabelAudit

_MOST_SHOWN = 20
_KINDS: dict[str, tuple[type[Config], str]] = {
    "data": (DataAudit, "leaks, repeats, conflicts, skew and cut prompts"),
    "labels": (LabelAudit, "the labels that are likeliest to be wrong"),
    "bias": (BiasAudit, "a word-list screen of references, or of a model's outputs"),
    "faithfulness": (FaithfulnessAudit, "whether explanations follow what answers follow"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    for name, (settings, purpose) in _KINDS.items():
        own = kinds.add_parser(name, help=purpose)
        add_flags(own, settings)
        add_json(own)


def run(arguments: argparse.Namespace) -> None:
    result = audit(**keywords(arguments))
    kinds = {"data": _data, "labels": _labels, "bias": _bias, "faithfulness": _faithfulness}
    describe = kinds[arguments.kind]
    print_result(arguments, result, lambda: "\n".join(describe(result, arguments)))


def _data(result: dict[str, Any], _: argparse.Namespace) -> Iterator[str]:
    rows = []
    for task, splits in result["tasks"].items():
        for split, found in splits.items():
            answer, share = next(iter(found["answers"].items()))
            repeated = (
                100 * max(found["commonest_explanations"].values(), default=0) / found["rows"]
            )
            counts = (found[name] for name in ("rows", "prompts_cut", "prompts_cut_by_the_authors"))
            rows.append(
                [task, split, f"{answer:.30}", f"{share:.1f}", f"{repeated:.1f}", *map(str, counts)]
            )
    header = ["task", "split", "commonest answer", "%", "commonest reason %", "rows", "cut"]
    yield table([*header, "cut by the authors"], rows, labels=3) + "\n"
    yield from result["findings"] or ["No leaks, repeats, conflicts, skew or stock explanations."]


def _labels(result: dict[str, Any], _: argparse.Namespace) -> Iterator[str]:
    """Whoever has read a held-out row's likelier answer can no longer answer it blind."""
    from ofax.audits.doubts import is_disputed

    disputed = list(filter(is_disputed, result["rows"]))
    in_train = [doubt for doubt in disputed if doubt["split"] == "train"]
    rows = [
        [
            *(f"{doubt[name]:.40}" for name in ("id", "file", "question", "answer", "likelier")),
            f"{doubt['likelier_probability']:.0%}",
        ]
        for doubt in in_train[:_MOST_SHOWN]
    ]
    yield result["conclusion"]
    if rows:
        yield "\nThe most doubtful training rows:"
        yield table(["id", "picture", "question", "answer", "likelier", "how sure"], rows, labels=5)
    if not result["too_weak"]:
        yield f"\nDisputed in val and test: {len(disputed) - len(in_train):,}."
    yield f"--json lists every row. To look at them in order: ofax review {result['out']}"


def _bias(result: dict[str, Any], arguments: argparse.Namespace) -> Iterator[str]:
    rows = [
        [
            task,
            kind,
            figure(found["references"]),
            figure(found.get("model")),
            with_interval(found.get("difference"), found.get("interval"), "+"),
            "the model uses more" if found.get("model_uses_more") else "",
        ]
        for task, kinds in result["tasks"].items()
        for kind, found in kinds.items()
        if kind != "rows"
    ]
    yield "Explanations, in percent, with a term that the question never mentioned:"
    yield table(["task", "kind", "references", "model", "difference [95%]", ""], rows, labels=2)
    shown = flagged(result, of_model="predictions" in arguments)
    for entry in shown[:_MOST_SHOWN]:
        terms = ", ".join(word for words in entry["terms"].values() for word in words)
        yield f"\n{entry['task']} {entry['id']} ({terms}): {entry['question']!r}"
        yield f"  {entry['explanation']!r}"
    source = "model's" if "predictions" in arguments else "dataset's"
    yield f"\nFlagged among the {source} explanations: {len(shown):,}. --json lists them all."
    yield result["caveat"]


def _faithfulness(result: dict[str, Any], arguments: argparse.Namespace) -> Iterator[str]:
    from ofax.audits.faithfulness import NOTES, faithfulness_table

    yield RENDERERS["text"]([faithfulness_table(result["tasks"])], NOTES)
    for task, figures in result["tasks"].items():
        yield figures["conclusion"]
        for found in figures["findings"].values():
            yield f"{task}: {found['question']} {found['finding'].capitalize()}."
            yield f"  {found['basis']} {found.get('to_settle', '')}".rstrip()
    yield f"\nThe examples that show it are in {arguments.out}/faithfulness.html"
