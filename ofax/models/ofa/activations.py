"""The memory that OFA's passes need, from its description alone.

The coefficients count the tensors that autograd keeps. benchmarks/census.py checks them against a
count of the GPU's route, and benchmarks/memory.py against peaks that are measured on a CPU.
"""

from ofax.models.decoding import MAX_NEW_TOKENS
from ofax.models.ofa.config import OfaConfig
from ofax.models.ofa.flops import convolutions

SOURCE_TOKENS, TARGET_TOKENS = 180, 80
"""A step's longest micro-batch is padded to a long VCR example."""
_MEAN_TARGET_TOKENS = 40


def training_bytes(
    config: OfaConfig,
    *,
    half: bool,
    recompute: bool,
    trunk_trains: bool,
    norms_train: bool,
    replies: int,
) -> tuple[float, float]:
    """What a micro-batch shares, and what each of its examples adds."""
    value, width, length = 2 if half else 4, config.width, config.grid**2 + SOURCE_TOKENS
    maps = [outputs for outputs, _ in convolutions(config)]
    encoder_layer = length * width * (10 + 20.2 * value)
    decoder_layer = width * (replies * TARGET_TOKENS * (15 + 28 * value) + length * 2.1 * value)
    trunk: float = value * (maps[0] + sum(maps)) * (2 if norms_train else 1)
    bias = config.heads * length**2 * value
    if recompute:  # Each block's input stays, and one block is recomputed.
        trunk = value * 2 * maps[0] + trunk * 0.6
        layers = 4 * width * length * config.encoder_layers + encoder_layer + bias
    else:
        layers = config.encoder_layers * encoder_layer + config.decoder_layers * decoder_layer
    logits = 3 * 4 * replies * _MEAN_TARGET_TOKENS * config.vocabulary
    shared = (config.encoder_layers + 5) * bias
    return shared, trunk * (1 if trunk_trains else 0.15) + layers + logits


def generation_bytes(config: OfaConfig, *, half: bool) -> float:
    """For each example: the encoder's widest moment, the decoder's cache, and a loss's logits."""
    value, length = 2 if half else 4, config.grid**2 + SOURCE_TOKENS
    encoder = length * config.width * (12 + 16 * value)
    trunk = 3 * value * next(convolutions(config))[0]
    cache = 2 * config.decoder_layers * (2 * length + MAX_NEW_TOKENS) * config.width * value
    return max(encoder, trunk) + cache + 3 * 4 * TARGET_TOKENS * config.vocabulary
