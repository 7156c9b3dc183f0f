"""BERTScore: F1 against the best reference, without idf or rescaling.

The paper and e-ViL use DistilBERT's fifth layer. The library's scorer guesses a model's kind from
its path, so the model is opened here and handed to the library's scoring function.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ofax.evaluation.unavailable import Unavailable
from ofax.hub import NotFetched, pretrained_folder

MODEL = "distilbert/distilbert-base-uncased"
LAYER = 5
FOLDER_VARIABLE = "OFAX_BERTSCORE_MODEL"
_ROWS_AT_ONCE = 2000
"""The library holds every sentence's vectors until it is done."""


def model_name() -> str:
    return os.environ.get(FOLDER_VARIABLE) or MODEL


class BertScore:
    def __init__(self, device: Any = None) -> None:
        from transformers import AutoModel, AutoTokenizer
        from transformers.utils import logging

        from ofax.hardware import local_device

        name, had_bars = model_name(), logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            folder = Path(name) if Path(name).is_dir() else pretrained_folder(name)
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
            self._model = AutoModel.from_pretrained(folder, num_hidden_layers=LAYER).eval()
            if len(self._tokenizer) < 0.9 * self._model.config.vocab_size:
                raise ValueError("its tokenizer's files are missing")
        except (OSError, ValueError, NotFetched) as error:
            reason = str(error).strip().partition("\n")[0]
            raise Unavailable(
                f"BERTScore cannot load {name} ({reason}). Run `ofax fetch` where there is "
                f"network, or set {FOLDER_VARIABLE} to a folder with that model."
            ) from None
        finally:
            if had_bars:
                logging.enable_progress_bar()
        self._device = device or local_device()
        self._model.to(self._device)

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> list[float]:
        """Each row's F1 against its best reference. An empty text scores 0."""
        from bert_score.utils import bert_cos_score_idf

        markers = (self._tokenizer.cls_token_id, self._tokenizer.sep_token_id)
        weights = defaultdict(lambda: 1.0, dict.fromkeys(markers, 0.0))
        pairs = [
            (row, candidate, reference)
            for row, candidate in enumerate(candidates)
            for reference in references[row]
            if candidate.strip() and reference.strip()
        ]
        best: dict[int, float] = {}
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            rows, said, truths = map(list, zip(*pairs[start : start + _ROWS_AT_ONCE], strict=True))
            scores = bert_cos_score_idf(
                self._model, truths, said, self._tokenizer, weights, device=self._device
            )
            for row, f1 in zip(rows, scores[:, 2].nan_to_num(0.0).tolist(), strict=True):
                best[row] = max(f1, best.get(row, f1))
        return [best.get(row, 0.0) for row in range(len(candidates))]
