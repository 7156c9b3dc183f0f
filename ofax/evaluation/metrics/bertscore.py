"""BERTScore: F1 against the best reference, without idf or rescaling.

The paper and e-ViL use DistilBERT's fifth layer. The library's scorer guesses a model's kind from
its path, so the model is opened here and handed to the library's scoring function.
"""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ofax.common.hub import NotFetched, pretrained_folder
from ofax.errors import first_line
from ofax.evaluation.metrics.base import Corpus, Metric, Unavailable, Unreadable
from ofax.evaluation.statistics import Statistic, mean

MODEL = "distilbert/distilbert-base-uncased"
LAYER = 5
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
FOLDER_VARIABLE = "OFAX_BERTSCORE_MODEL"
_BATCH_SIZE = 64
_ROWS_AT_ONCE = 2000
"""The library holds every sentence's vectors until it is done."""
_UNREAD_IN_ALL, _UNREAD_IN_ONE = 0.05, 0.5
"""The shares of the references' characters, and of any one's, that a model may fail to read."""


def model_and_layer(choice: str | None) -> tuple[str, int]:
    """Of NAME or NAME:LAYER. Without a layer, it is the one that BERTScore's authors found best."""
    choice = choice or os.environ.get(FOLDER_VARIABLE) or MODEL
    name, _, layer = choice.rpartition(":")
    if name and layer.isdigit():
        return name, int(layer)
    if choice == MODEL:
        return MODEL, LAYER
    from bert_score.utils import model2layers

    return choice, model2layers.get(choice) or model2layers.get(Path(choice).name, LAYER)


def describe_model(choice: str | None) -> str:
    return "{}, layer {}".format(*model_and_layer(choice))


def _identity(choice: str | None) -> str:
    """Changes with the model. A folder may be filled anew under the same name."""
    name, layer = model_and_layer(choice)
    files = sorted(Path(name).glob("*")) if Path(name).is_dir() else []
    return f"{name}:{layer}:{[(file.name, file.stat().st_mtime_ns) for file in files]}"


class BertScore:
    def __init__(self, device: Any = None, choice: str | None = None) -> None:
        from transformers import AutoConfig, AutoModel, AutoTokenizer
        from transformers.utils import logging

        from ofax.common.hardware import local_device

        name, layer = model_and_layer(choice)
        self._name = name
        had_bars = logging.is_progress_bar_enabled()
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # It would list every weight of the layers that we leave out.
        logging.disable_progress_bar()
        try:
            folder = Path(name) if Path(name).is_dir() else pretrained_folder(name)
            config = AutoConfig.from_pretrained(folder)
            if config.is_encoder_decoder or not 0 < layer <= config.num_hidden_layers:
                raise ValueError(f"it is no encoder with a layer {layer}")
            spaced = {"add_prefix_space": True} if config.model_type == "roberta" else {}
            self._tokenizer = AutoTokenizer.from_pretrained(folder, **spaced)
            self._model = AutoModel.from_pretrained(folder, num_hidden_layers=layer).eval()
            if len(self._tokenizer) < 0.9 * self._model.config.vocab_size:
                raise ValueError("its tokenizer's files are missing")
        except (OSError, ValueError, NotFetched) as error:
            reason = first_line(error)
            raise Unavailable(
                f"BERTScore cannot load {name} ({reason}). Run `ofax fetch` where there is "
                f"network, or set {FOLDER_VARIABLE} to a folder with that model."
            ) from None
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
        self._device = device or local_device()
        self._model.to(self._device)

    def require_reading(self, references: Iterable[str]) -> None:
        """Words that a tokenizer does not know, or strips of their accents, would look alike."""

        @functools.cache
        def lost(word: str) -> bool:
            ids = self._tokenizer.encode(word, add_special_tokens=False)
            marks = _marks(self._tokenizer.decode(ids)) < _marks(word)
            return marks or not ids or self._tokenizer.unk_token_id in ids

        shares = [
            (sum(len(word) for word in words if lost(word)), sum(map(len, words)), text)
            for text in references
            if (words := text.split())
        ]
        if not shares:
            return
        unread, length, worst = max(shares, key=lambda share: share[0] / share[1])
        overall = sum(share[0] for share in shares) / sum(share[1] for share in shares)
        if overall > _UNREAD_IN_ALL or unread > _UNREAD_IN_ONE * length:
            raise Unreadable(
                f"{self._name} cannot read references such as {worst[:40]!r}. Choose a model that "
                f"can with --bertscore-model, such as {MULTILINGUAL}."
            )

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> list[float]:
        """Each row's F1 against its best reference. An empty text scores 0."""
        pairs = [
            (row, candidate, reference)
            for row, candidate in enumerate(candidates)
            for reference in references[row]
            if candidate.strip() and reference.strip()
        ]
        best: dict[int, float] = {}
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            rows, said, truths = map(list, zip(*pairs[start : start + _ROWS_AT_ONCE], strict=True))
            for row, f1 in zip(rows, self._f1(said, truths), strict=True):
                best[row] = max(f1, best.get(row, f1))
        return [best.get(row, 0.0) for row in range(len(candidates))]

    def _f1(self, said: list[str], truths: list[str]) -> list[float]:
        """Of each pair. Beside a model in training, a GPU may have room only for small batches."""
        from bert_score.utils import bert_cos_score_idf

        from ofax.common.hardware import is_out_of_memory, reliable_kernels

        markers = (self._tokenizer.cls_token_id, self._tokenizer.sep_token_id)
        weights = defaultdict(lambda: 1.0, dict.fromkeys(markers, 0.0))
        size = _BATCH_SIZE
        while True:
            try:
                with reliable_kernels():
                    scores = bert_cos_score_idf(
                        *(self._model, truths, said, self._tokenizer, weights),
                        batch_size=size,
                        device=self._device,
                    )
                return scores[:, 2].nan_to_num(0.0).tolist()
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                size //= 2


def _marks(text: str) -> int:
    return sum(unicodedata.category(c) == "Mn" for c in unicodedata.normalize("NFD", text))


def bertscore(corpus: Corpus) -> Statistic:
    def model() -> BertScore:
        return corpus.shared.get(BertScore, None, corpus.bertscore_model)

    def check_reading(_: object) -> list[bool]:
        model().require_reading(corpus.every_reference)
        return [True]

    name = f"BERTScore:{_identity(corpus.bertscore_model)}"
    if not corpus.rows[0].rules.published:
        corpus.kept.get(f"{name}:reads", [corpus.every_reference], check_reading)
    pairs = list(zip(corpus.explanations, corpus.references, strict=True))
    return mean(corpus.kept.get(name, pairs, lambda new: model()(*zip(*new, strict=True))))


_MEANING = "Likeness in meaning, by a language model. Unrelated texts still get about 70."
METRIC = Metric("bertscore", "BERTScore", bertscore, _MEANING, is_percentage=False)
