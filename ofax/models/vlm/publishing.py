"""What other programs need of a folder: the base's own tensor names, and greedy generation."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ofax.common.files import write_json

CONVERSIONS = "ofax_conversions"
"""The key in config.json for the ways in which transformers renamed the base's tensors."""


def note_conversions(network: Any) -> None:
    """transformers forgets them once the weights have been saved under their names in memory."""
    if not hasattr(network.config, "ofax"):
        used = getattr(network, "_weight_conversions", None)
        setattr(network.config, CONVERSIONS, None if used is None else list(map(_name_of, used)))


def _name_of(conversion: Any) -> str:
    return f"{conversion.scope_prefix}:{','.join(conversion.source_patterns)}"


def under_published_names(network: Any, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A folder without that note is taken to have needed all that its family may."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, revert_weight_conversion

    used = getattr(network.config, CONVERSIONS, None)
    possible = get_model_conversion_mapping(network, add_legacy=False)
    if used is None:
        stays = (c for c in possible if isinstance(c, PrefixChange) and "vision" not in _name_of(c))
        used = set(map(_name_of, possible)) - set(map(_name_of, stays))
    network._weight_conversions = [each for each in possible if _name_of(each) in used]
    return revert_weight_conversion(network, dict(tensors))


def write_generation_config(
    folder: Path, network: Any, ends: Sequence[int], max_tokens: int, beams: int
) -> None:
    """Without the base's sampling and penalties. vLLM reads `temperature`, and not `do_sample`."""
    base = json.loads(network.generation_config.to_json_string())
    tokens = {name: base[name] for name in base if name.endswith("_token_id")}
    # Many bases list only the end of a text, and training teaches the end of a turn.
    tokens["eos_token_id"] = list(dict.fromkeys(ends))
    greedy = {"do_sample": False, "temperature": 0.0, "repetition_penalty": 1.0}
    limits = {"max_new_tokens": max_tokens, "num_beams": beams}
    write_json(folder / "generation_config.json", tokens | greedy | limits)
