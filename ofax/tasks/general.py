"""Any other task: a question, perhaps with choices, answered in the dataset's own words."""

from ofax.records import Example
from ofax.tasks.base import Task


class General(Task):
    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, example: Example) -> None:
        """Any number of choices will do."""

    def fits(self, example: Example) -> bool:
        return True

    def text(self, example: Example) -> str:
        if not example.choices:
            return example.question
        return f"{example.question} choices: {'; '.join(example.choices)}"

    def frame(self, text: str) -> str:
        return f" {text}"
