"""OFA's text vocabulary is BART's. After it come image codes, which we never use, and location
tokens; neither is known to the tokenizer, so no text can ever spell one.
"""

import json
from pathlib import Path
from typing import Any

from ofax.errors import OfaxError
from ofax.models.ofa.config import BINS, FULL_VOCABULARY

BART = "facebook/bart-base"
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")


def load_tokenizer(source: str | Path) -> Any:
    from transformers import BartTokenizer

    if isinstance(source, Path) and not any(
        (source / name).is_file() for name in ("tokenizer.json", "merges.txt")
    ):
        raise OfaxError(f"{source} has no tokenizer.json. Copy the whole model folder.")
    try:
        return BartTokenizer.from_pretrained(source, split_special_tokens=True)
    except (OSError, ValueError) as error:
        raise OfaxError(
            f"Cannot load the tokenizer of {source}: {error}\nOn a machine without network, "
            f"fill the Hugging Face cache first: hf download {BART} --include '*.json' merges.txt"
        ) from None


def new_tokenizer(vocabulary: int) -> Any:
    """BART's tokenizer, or for a small vocabulary its bytes and as many of its first merges as fit.

    Either encodes any text.
    """
    tokenizer = load_tokenizer(BART)
    if vocabulary >= FULL_VOCABULARY:
        return tokenizer
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    pieces = [*_SPECIAL, *sorted(piece for piece in model["vocab"] if len(piece) == 1)]
    merges = [tuple(pair) for pair in model["merges"][: vocabulary - BINS - len(pieces) - 1]]
    pieces += [*map("".join, merges), "<mask>"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return type(tokenizer)(vocab=vocab, merges=merges, split_special_tokens=True)
