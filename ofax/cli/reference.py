"""Writes docs/commands.md from the parsers: `make docs`."""

import argparse
import importlib
from collections.abc import Iterator

from ofax.cli import COMMANDS


def _parsers(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    steps = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if not steps:
        yield parser
    for action in steps:
        for choice in action._choices_actions:
            step = action.choices[choice.dest]
            step.description = f"{parser.description} This step: {choice.help}."
            yield step


def _spelling(action: argparse.Action) -> str:
    value = ", ".join(map(str, action.choices)) if action.choices and not action.metavar else None
    value = value or str(action.metavar or action.dest.upper())
    if action.nargs in ("+", "*"):
        value += "..."
    if not action.option_strings:
        return f"`{value}`"
    flag = action.option_strings[0]
    spelt = f"`{flag}`" if action.nargs == 0 else f"`{flag} {value}`"
    return f"{spelt} (required)" if action.required else spelt


def reference() -> str:
    """A flag is described under the first command that takes it."""
    described: dict[tuple[str, str], str] = {}
    parts = [
        "# Commands",
        "`make docs` writes this page from the parsers, and `ofax COMMAND --help` says the same. A "
        "switch that is a setting also has a `--no-` form. `trainer/main.py` takes the flags of "
        "`ofax train`, but for `--ranks`.",
    ]
    for command in sorted(COMMANDS, key=lambda name: name != "train"):
        module = importlib.import_module(f"ofax.cli.{command}")
        module.add_arguments(
            whole := argparse.ArgumentParser(
                f"ofax {command}", description=module.__doc__, add_help=False
            )
        )
        for parser in _parsers(whole):
            rows = []
            shared: dict[str, list[str]] = {}
            sections = {a: g.title for g in parser._action_groups[2:] for a in g._group_actions}
            section = None
            ordered = (action for group in parser._action_groups for action in group._group_actions)
            for action in (action for action in ordered if action.dest != "help"):
                name, text = _spelling(action), (action.help or "").replace("%%", "%")
                first = described.setdefault((name, text), parser.prog)
                if first == parser.prog or action.required:
                    if sections.get(action) != section:
                        section = sections.get(action)
                        rows.append(f"| **{section}** | |")
                    rows.append(f"| {name} | {text} |")
                else:
                    shared.setdefault(first, []).append(f"`{action.option_strings[0]}`")
            parts += [f"## {parser.prog}", " ".join((parser.description or "").split())]
            if rows:
                parts.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
            for first, names in shared.items():
                listed = ", ".join(names) if len(names) < 30 else "the training flags"
                parts.append(f"As in [{first}](#{first.replace(' ', '-')}): {listed}.")
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
