"""Counts, on a CPU, what LoRA and `evaluate` ask of a GPU for each COCO picture in Qwen2.5-VL-7B.

The model has that one's layers, heads, windows and tokens. Its layers are narrow, which changes no
count. An operation counts if it touches the device. A wait is a read from it, or a blocking copy.
"""

import argparse
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.counter import READS, Operations
from ofax.common import hardware
from ofax.common.console import configure, print_json, run_command, table
from ofax.common.images import encode_image
from ofax.models.base import Backbone
from ofax.models.loading import load_model
from ofax.models.options import Caching, ModelOptions
from ofax.models.vlm.processor import ChatProcessor
from ofax.models.vlm.vision import FrozenTower
from ofax.predict import Predictor
from ofax.predict.local import LocalModel
from ofax.records import Example, Prompt, Target
from ofax.tasks import get_task
from tests.models.tiny_vlm import MAKERS
from tests.second_device import DEVICE, SecondDevice, is_there

MICRO_BATCH, EVALUATED = 16, 40
"""The first is what fits in 80 GB."""
_SIZED_BY_DATA = {"nonzero", "unique_consecutive", "masked_select"}


def save_narrow_qwen(folder: Path) -> None:
    import transformers

    make: Any = MAKERS["qwen2.5"]
    config, processor = make()
    ids = {name: value for name, value in config.to_dict().items() if name.endswith("_token_id")}
    text = config.text_config.to_dict() | {"num_hidden_layers": 28, "layer_types": None}
    tower = {"hidden_size": 64, "intermediate_size": 32, "out_hidden_size": text["hidden_size"]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.image_processor = transformers.Qwen2VLImageProcessor(patch_size=14)
    processor.save_pretrained(folder)


class Counting(SecondDevice):
    def __init__(self) -> None:
        super().__init__()
        self.operations = Operations(has_data=True)
        self.part = "rest"
        self.counts: Counter[tuple[str, str]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if not any(map(is_there, leaves)):
            return super().__torch_function__(func, types, args, kwargs)
        self.counts[self.part, "waits"] += _waits(func, args, kwargs)
        before = self.operations.counts.total()
        with self.operations:
            result = super().__torch_function__(func, types, args, kwargs)
        launched = self.operations.counts.total() - before
        is_one_kernel = func is torch.nn.functional.scaled_dot_product_attention
        self.counts[self.part, "operations"] += 1 if is_one_kernel else launched
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        features, process = FrozenTower._features, ChatProcessor._process

        def in_the_tower(*arguments: Any) -> Any:
            with mock.patch.object(self, "part", "tower"):
                return features(*arguments)

        def noting_the_thread(*arguments: Any) -> Any:
            self.counts["main thread", "pictures"] += (
                threading.current_thread() is threading.main_thread()
            )
            return process(*arguments)

        with (
            mock.patch.object(FrozenTower, "_features", in_the_tower),
            mock.patch.object(ChatProcessor, "_process", noting_the_thread),
            mock.patch.object(hardware, "GPU_TYPES", {"cpu"}),
            self,
        ):
            yield


def _waits(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = func.__name__
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    if func is Tensor.to:
        places = [is_there(each) for each in (*args, *kwargs.values())]
        crosses = len(set(places) - {None}) > 1
        return crosses and not (kwargs.get("non_blocking") and not places[0])
    if name in ("__getitem__", "__setitem__"):
        return any(each.dtype == torch.bool or not is_there(each) for each in tensors[1:])
    is_built_from_numbers = func in (torch.tensor, torch.as_tensor) and not tensors
    is_repeated_by_data = name == "repeat_interleave" and len(tensors) > 1
    is_read = func in READS or name == "__index__" or name in _SIZED_BY_DATA
    return is_read or is_built_from_numbers or is_repeated_by_data


def _prompts(count: int, first: int) -> list[Prompt]:
    """Each has a picture of its own, as in VQA-X."""
    sizes = ((640, 480), (640, 427), (480, 640), (500, 375))
    pictures = (Image.new("RGB", sizes[n % 4], (n, 0, 0)) for n in range(first, first + count))
    rows = (Example("", "vqax", "What colour is this?", (encode_image(p),)) for p in pictures)
    return [get_task("vqax").prompt(row, Target("red", "it is a tomato")) for row in rows]


def _counted(model: Backbone, work: Callable[[], object], rows: int) -> dict[str, float]:
    counting = Counting()
    with counting.watching():
        model.to(DEVICE)
        counting.counts.clear()
        work()
    names = {"tower": "for each picture", "rest": "for the rest of each row"}
    found = {
        f"{kind} {words}": round(counting.counts[part, kind] / rows, 2)
        for part, words in names.items()
        for kind in ("operations", "waits")
    }
    return found | {
        "pictures processed on the main thread": counting.counts["main thread", "pictures"]
    }


def census(scratch: Path) -> dict[str, dict[str, float]]:
    """Of a forward pass that fills the cache, and of 16 tokens for each row."""
    save_narrow_qwen(scratch)
    options = ModelOptions(model=str(scratch), lora=16, max_new_tokens=16)
    trained, asked = load_model(options), load_model(options)
    trained.prepare_training(options)
    trained.hold_for_training(options, "bf16", DEVICE)
    trained.cache_features(Caching(cache_dir=scratch / "cache"), "bf16", DEVICE)
    asked.hold_for_inference("bf16")

    def train() -> None:
        batches = list(trained.processor.batches(_prompts(MICRO_BATCH, 0), MICRO_BATCH))
        for batch in trained.processor.with_pixels(batches):
            with hardware.autocast("bf16", DEVICE), torch.no_grad():
                trained(batch.to(DEVICE))

    def evaluate() -> None:
        Predictor(LocalModel(asked, "bf16", DEVICE)).complete(_prompts(EVALUATED, MICRO_BATCH))

    return {
        "LoRA": _counted(trained, train, MICRO_BATCH),
        "evaluate": _counted(asked, evaluate, EVALUATED),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    configure()
    with tempfile.TemporaryDirectory() as scratch:
        counts = census(Path(scratch))
    if as_json:
        print_json(counts)
        return
    rows = [[name, *(f"{own[name]:g}" for own in counts.values())] for name in counts["LoRA"]]
    print(table(["counted", *counts], rows))


if __name__ == "__main__":
    sys.exit(run_command(main))
