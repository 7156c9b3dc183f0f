"""Checks data for leaks and skew, and explanations for bias and for faithfulness."""

import argparse
from pathlib import Path
from typing import Any

from ofax.cli.arguments import add_caching, add_json, add_model, count, keywords
from ofax.common.console import figure, print_json, table
from ofax.jobs.audit import audit_bias, audit_data, audit_faithfulness, flagged
from ofax.records import SPLITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    data = kinds.add_parser("data", help="leaks, repeats, conflicts, skew and cut prompts")
    bias = kinds.add_parser(
        "bias", help="a word-list screen of references, or of a model's outputs"
    )
    bias.add_argument(
        "--predictions", type=Path, help="A model's outputs, to compare with the references."
    )
    bias.add_argument("--split", choices=SPLITS, help="Default: train, or the predictions' own.")
    faithful = kinds.add_parser(
        "faithfulness", help="whether explanations follow what answers follow"
    )
    add_model(faithful)
    add_caching(faithful)
    add = faithful.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="For faithfulness.html and .json.")
    add("--split", choices=SPLITS, default="val", help="Default: val.")
    add("--examples", type=count, default=300, help="Drawn from each task. Default: 300.")
    add("--occluded", type=count, default=40, help="Of those, how many get heat maps. Default: 40.")
    add("--seed", type=int, default=0, help="Decides the examples and changes. Default: 0.")
    for kind in (data, bias, faithful):
        kind.add_argument(
            "--data", required=True, help="The --out of `ofax shard`, or its address."
        )
        kind.add_argument("--task", help="Only these tasks. Default: all that are there.")
        add_json(kind)
    for kind in (data, bias):
        kind.add_argument(
            "--write-ids",
            type=Path,
            metavar="FILE",
            help="List the rows found, for training's --exclude.",
        )


def run(arguments: argparse.Namespace) -> None:
    {"data": _data, "bias": _bias, "faithfulness": _faithfulness}[arguments.kind](arguments)


def _data(arguments: argparse.Namespace) -> None:
    result = audit_data(**keywords(arguments, "kind"))
    if arguments.json:
        print_json(result)
        return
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
    header = [
        "task",
        "split",
        "commonest answer",
        "%",
        "commonest reason %",
        "rows",
        "cut",
        "cut by the authors",
    ]
    print(table(header, rows, labels=3), end="\n\n")
    print(
        "\n".join(result["findings"]) or "No leaks, repeats, conflicts, skew or stock explanations."
    )


def _bias(arguments: argparse.Namespace) -> None:
    result, of_model = audit_bias(**keywords(arguments, "kind")), bool(arguments.predictions)
    if arguments.json:
        print_json(result)
    else:
        _print_bias(result, flagged(result, of_model), "model's" if of_model else "dataset's")


def _print_bias(result: dict[str, Any], shown: list[dict[str, Any]], source: str) -> None:
    from ofax.evaluation.formats import with_interval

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
    print("Explanations, in percent, with a term that the question never mentioned:")
    print(table(["task", "kind", "references", "model", "difference [95%]", ""], rows, labels=2))
    for entry in shown[:20]:
        terms = ", ".join(word for words in entry["terms"].values() for word in words)
        print(
            f"\n{entry['task']} {entry['id']} ({terms}): {entry['question']!r}\n  "
            f"{entry['explanation']!r}"
        )
    print(f"\nFlagged among the {source} explanations: {len(shown):,}. --json lists them all.")
    print(result["caveat"])


def _faithfulness(arguments: argparse.Namespace) -> None:
    from ofax.audits.faithfulness import NOTES, faithfulness_table
    from ofax.evaluation.formats import RENDERERS

    result = audit_faithfulness(**keywords(arguments, "kind"))
    if arguments.json:
        print_json(result)
    else:
        print(RENDERERS["text"]([faithfulness_table(result["tasks"])], NOTES))
        for task, figures in result["tasks"].items():
            print(figures["conclusion"])
            for found in figures["findings"].values():
                print(f"{task}: {found['question']} {found['finding'].capitalize()}.")
                print(f"  {found['basis']} {found.get('to_settle', '')}".rstrip())
        print(f"\nThe examples that show it are in {arguments.out / 'faithfulness.html'}")
