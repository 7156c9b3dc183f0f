"""OFA's text vocabulary is BART's. After it come image codes, which we never use, and location
tokens; neither is known to the tokenizer, so no text can ever spell one.
"""

import functools
import json
from pathlib import Path
from typing import Any

from ofax.common.hub import FETCH, hub_folder
from ofax.errors import OfaxError
from ofax.models.ofa.config import BINS, FULL_VOCABULARY

BART = "facebook/bart-base"
BART_TOKENS = 50_265
_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json")
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")
_BECAUSE = 142


def _has_tokenizer(folder: Path) -> bool:
    forms = (("tokenizer.json",), ("vocab.json", "merges.txt"))
    return any(all((folder / name).is_file() for name in form) for form in forms)


def load_tokenizer(folder: Path, vocabulary: int, remedy: str = "") -> Any:
    """The folder's tokenizer, if it is that of a model with `vocabulary` entries.

    Given no files, transformers makes a tokenizer of five tokens, to which every text is empty.
    """
    from transformers import BartTokenizer

    remedy = remedy or "Copy the whole model folder again."
    if not _has_tokenizer(folder):
        raise OfaxError(f"{folder} has no tokenizer.json. {remedy}")
    try:
        tokenizer = BartTokenizer.from_pretrained(folder, split_special_tokens=True)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise OfaxError(f"Cannot load the tokenizer in {folder}: {error}\n{remedy}") from None
    full = vocabulary >= FULL_VOCABULARY
    expected, sample = BART_TOKENS if full else vocabulary - BINS, "A café, because"
    ids = tokenizer.backend_tokenizer.encode(sample, add_special_tokens=False).ids
    if tokenizer.vocab_size != expected:
        problem = f"has {tokenizer.vocab_size:,} tokens, and its model needs {expected:,}"
    elif tokenizer.decode(ids) != sample or (full and ids[-1] != _BECAUSE):
        problem = "does not encode text as its model's does"
    else:
        return tokenizer
    raise OfaxError(f"The tokenizer in {folder} {problem}. {remedy}")


@functools.cache
def new_tokenizer(vocabulary: int) -> Any:
    """BART's tokenizer, or for a small vocabulary its bytes and as many of its first merges as fit.

    Either encodes any text.
    """
    tokenizer = load_tokenizer(hub_folder(BART, _FILES, _has_tokenizer), FULL_VOCABULARY, FETCH)
    if vocabulary >= FULL_VOCABULARY:
        return tokenizer
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    pieces = [*_SPECIAL, *sorted(piece for piece in model["vocab"] if len(piece) == 1)]
    merges = [tuple(pair) for pair in model["merges"][: vocabulary - BINS - len(pieces) - 1]]
    pieces += [*map("".join, merges), "<mask>"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return type(tokenizer)(vocab=vocab, merges=merges, split_special_tokens=True)
