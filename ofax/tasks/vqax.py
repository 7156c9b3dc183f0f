"""VQA-X: an open question about a photo."""

from ofax.tasks.base import Task


class VqaX(Task):
    name = "vqax"

    def frame(self, text: str) -> str:
        return f" {text}" if text.endswith("?") else f" {text}?"
