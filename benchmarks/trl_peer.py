"""LoRA on SmolVLM-256M, by ofax and by TRL's SFTTrainer, over two epochs of the same rows.

TRL runs without gradient checkpointing. It loads fp32 weights unless it is told otherwise, so in
bf16 it is timed twice: as it comes, and with bf16 weights.

ofax starts with an empty cache. A second run, in another process, shares that cache's folder. Then
`ofax evaluate` takes each run's model over the same unseen pictures, and is timed as a whole.
"""

import itertools
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks import peer
from benchmarks.sides import Ours, Side
from benchmarks.turns import line, started
from datasets_wds.stream import stream
from ofax.audits.exclusions import write_exclusions
from ofax.common.hardware import DTYPES, autocast
from ofax.common.hub import pretrained_folder
from ofax.common.images import decode_image
from ofax.errors import OfaxError
from ofax.models.vlm.weights import import_peft
from ofax.records import Prompt
from trainer.data import open_data
from trainer.objectives.likelihood import summed_loss
from trainer.settings.config import TrainConfig, resolve

MODEL, RANK, BATCH, STEPS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 8, 4
"""STEPS make an epoch."""


class OursOnChats(Ours):
    def first_loss(self) -> float:
        model, precision = self.engine.model, self.config.precision
        batch = next(model.processor.batches(self.spare(), 2)).to(self.device)
        with model.inference(), autocast(precision, self.device):
            return summed_loss(model(batch), batch.targets, 0).item() / len(batch.targets)

    def export(self) -> Path:
        self.engine.export(self.config.run_folder / "model", {"step": 1})
        return self.config.run_folder / "model"


class Trl(Side):
    """Its own training loop runs on a thread, and waits after each step."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.model = None
        self.go, self.done = queue.SimpleQueue[None](), queue.SimpleQueue[None]()

    def conversations(self, prompts: list[Prompt]) -> Iterator[dict[str, Any]]:
        for prompt in prompts:
            image, target = decode_image(prompt.example.image), prompt.target
            assert target
            yield {
                "images": [image],
                "prompt": [
                    {"role": "user", "content": self.processor.question(prompt, image.size)}
                ],
                "completion": [
                    {"role": "assistant", "content": self.processor.reply_format.write(target)}
                ],
            }

    def start_training(self) -> None:
        sys.path.append(str(peer.FOLDER))
        peft, side = import_peft(), self
        import datasets
        import transformers
        import trl

        class Turns(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                side.done.put(None)
                side.go.get()

        config, rows = (
            self.config,
            (row for s in range(2 * STEPS + 1) for row in self.conversations(self.prompts(s))),
        )
        settings = trl.SFTConfig(
            str(config.run_folder),
            model_init_kwargs={"dtype": DTYPES["fp32" if config.frozen_fp32 else config.precision]},
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            learning_rate=config.lr,
            bf16=config.precision == "bf16",
            use_cpu=self.device.type == "cpu",
            gradient_checkpointing=False,
            max_length=None,
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        self.trainer = trl.SFTTrainer(
            str(pretrained_folder(MODEL)),
            settings,
            train_dataset=datasets.Dataset.from_list(list(rows)),
            processing_class=self.processor.processor,  # type: ignore[attr-defined]
            peft_config=peft.LoraConfig(
                r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj"
            ),
            callbacks=[Turns()],
        )

    def first_loss(self) -> float:
        """TRL also teaches the line break after the end token, which is masked here."""
        inputs = self.trainer.data_collator(list(self.conversations(self.spare())))
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        for labels in inputs["labels"]:
            labels[(labels >= 0).nonzero()[-1]] = -100
        with torch.no_grad(), autocast(self.config.precision, self.device):
            return self.trainer.model(**inputs).loss.item()

    def train(self, step: int) -> tuple[float, None]:
        def work() -> None:
            self.go.put(None) if step else threading.Thread(
                target=self.trainer.train, daemon=True
            ).start()
            self.done.get(timeout=600)

        return self.timed(work)


def require_agreement(losses: Mapping[str, float], precision: str) -> None:
    if max(losses.values()) - min(losses.values()) > (0.05 if precision == "bf16" else 1e-3):
        raise OfaxError(f"The sides disagree on a loss: {losses}.")


def compare(scratch: Path, precision: str) -> Iterator[dict[str, Any]]:
    settings = {"task": "vqax", "data": str(scratch / "shards"), "model": MODEL, "lora": RANK}
    settings |= {"batch_size": BATCH, "micro_batch_size": BATCH, "precision": precision}
    settings["fit_schedule"] = False  # Both sides then take the same steps, from a cold cache.
    config = resolve({**settings, "eval_every": 0, "label_smoothing": 0, "workers": 0})
    rest = itertools.islice(stream(open_data(config).train["vqax"]), STEPS * BATCH, None)
    write_exclusions(scratch / "rest.csv", (("vqax", example.id) for example in rest))
    config = config.replace(exclude=scratch / "rest.csv", cache_dir=scratch / "cache")
    peers = {"TRL": config.replace(out=scratch / "trl", frozen_fp32=True)}
    if precision == "bf16":
        peers["TRL with bf16 weights"] = config.replace(out=scratch / "trl")
    ours = {
        "ofax": config.replace(out=scratch / "first"),
        "again": config.replace(out=scratch / "second", lr=2 * config.lr),
    }
    with ExitStack() as stack:
        sides = {name: stack.enter_context(started(Trl, each)) for name, each in peers.items()}
        sides |= {name: stack.enter_context(started(OursOnChats, c)) for name, c in ours.items()}
        for side in sides.values():
            side("start_training")
        require_agreement({name: side("first_loss") for name, side in sides.items()}, precision)
        turns = [{n: side("train", s)[0] for n, side in sides.items()} for s in range(2 * STEPS)]
        peaks = {name: [side("memory")] for name, side in sides.items()}
        models = [sides[name]("export") for name in ours]
    first = {name: [turn[name] for turn in turns[:STEPS]] for name in sides}
    later = {name: [turn[name] for turn in turns[STEPS:]] for name in sides}
    for name in peers:
        yield line(f"first epoch ({name})", "s per step", first["ofax"], first[name])
        yield line(f"later epochs ({name})", "s per step", later["ofax"], later[name])
        yield line(
            f"a second run's first epoch ({name})", "s per step", first["again"], first[name]
        )
        yield line(f"memory ({name})", "GiB", peaks["ofax"], peaks[name])
    yield line("a second run's first epoch (ofax)", "s per step", first["again"], first["ofax"])
    cold, warm = (_evaluation_seconds(model, config) for model in models)
    yield line("evaluating a second adapter (ofax)", "s", [warm], [cold])


def _evaluation_seconds(model: Path, config: TrainConfig) -> float:
    command = [sys.executable, "-m", "ofax", "evaluate", f"--model={model}"]
    command += [f"--data={config.data}", "--task=vqax", "--split=test", f"--out={model}-test"]
    command += [f"--cache-dir={config.cache_dir}", f"--precision={config.precision}"]
    began = time.perf_counter()
    subprocess.run([*command, "--max-new-tokens=32", "--metrics"], check=True, capture_output=True)
    return time.perf_counter() - began
