"""The columns by which a row of `ofax review` says how it came about. Shards keep them."""

from ofax.records import Example

REVIEW_OF = "review_of"
"""Tells which row of the reviewed table it is."""

REVIEWED_AT = "reviewed_at"
"""In UTC. An older decision never undoes a later one."""
REMOVED = "removed_in_review"
"""Lists the fields that the person has emptied. Other blank ones stay as the shards have them."""

HOW_ANSWERED = "how_answered"
BLIND = "blind"
REVISED = "blind, and then changed"
IN_SIGHT = "with the model's answer in sight"

OUTDATED_ANSWER = "outdated_answer"
"""The label that a row had before any review, if it has another now."""

ACCEPTED = "a model, and accepted by a person"
"""As `Example.labelled_by`."""


def saw_the_model(example: Example) -> bool:
    return example.columns.get(HOW_ANSWERED) in (REVISED, IN_SIGHT)
