"""The arithmetic that training needs, for model FLOPs utilisation.

Only products and convolutions on real tokens count. Padding and recomputation do not.
"""

from collections.abc import Iterator

from ofax.models.ofa.config import OfaConfig


def convolutions(config: OfaConfig) -> Iterator[tuple[int, int]]:
    """For each of the trunk's convolutions: its outputs per image, and the inputs to each."""
    yield (config.resolution // 2) ** 2 * 64, 3 * 7 * 7
    side, channels = config.resolution // 4, 64
    for stage, blocks in enumerate(config.trunk_blocks):
        inner = config.trunk_width << stage
        for block in range(blocks):
            yield side**2 * inner, channels
            side //= 2 if stage and not block else 1
            yield side**2 * inner, 9 * inner
            yield side**2 * 4 * inner, inner
            if not block:
                yield side**2 * 4 * inner, channels
            channels = 4 * inner


def trunk_flops(config: OfaConfig, *, trains: bool) -> int:
    """For one picture, with its projection."""
    trunk = sum(outputs * inputs for outputs, inputs in convolutions(config))
    projection = config.grid**2 * 16 * config.trunk_width * config.width
    return 2 * (3 * projection + trunk * (3 if trains else 1))


def training_flops(
    config: OfaConfig, source: int, target: int, *, trunk_trains: bool, table_trains: bool
) -> int:
    """For one example. A product costs as much again for each gradient that it must give."""
    width, length = config.width, config.grid**2 + source
    encoder = config.encoder_layers * length * width * (12 * width + 2 * length)
    decoder = (
        config.decoder_layers
        * width
        * (target * (14 * width + 2 * target + 2 * length) + 2 * length * width)
    )
    logits = target * width * config.vocabulary
    rest = 2 * (3 * (encoder + decoder) + logits * (3 if table_trains else 2))
    return rest + trunk_flops(config, trains=trunk_trains)
