"""BERTScore as the paper and e-ViL use it: DistilBERT's fifth layer, no idf, no rescaling."""

import os
from collections.abc import Sequence
from typing import Any

from ofax.evaluation.unavailable import Unavailable

MODEL = "distilbert/distilbert-base-uncased"
LAYER = 5
FOLDER_VARIABLE = "OFAX_BERTSCORE_MODEL"
_ROWS_AT_ONCE = 2000
"""The library holds every sentence's vectors until it is done."""


def model_name() -> str:
    return os.environ.get(FOLDER_VARIABLE) or MODEL


class BertScore:
    def __init__(self, device: Any = None) -> None:
        from bert_score import BERTScorer
        from transformers.utils import logging

        had_bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            self._scorer = BERTScorer(model_type=model_name(), num_layers=LAYER, device=device)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise Unavailable(
                f"BERTScore cannot load {model_name()} ({reason}). Download {MODEL} from Hugging "
                f"Face, and set {FOLDER_VARIABLE} to its folder."
            ) from None
        finally:
            if had_bars:
                logging.enable_progress_bar()

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> list[float]:
        """Each row's F1 against its best reference. An empty text scores 0."""
        usable = [[text for text in texts if text.strip()] for texts in references]
        rows = [row for row, text in enumerate(candidates) if text.strip() and usable[row]]
        scores = [0.0] * len(candidates)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            _, _, f1 = self._scorer.score([candidates[r] for r in part], [usable[r] for r in part])
            for row, value in zip(part, f1.nan_to_num(0.0).tolist(), strict=True):
                scores[row] = value
        return scores
