"""LoRA on SmolVLM-256M, by ofax and by TRL's SFTTrainer, over two epochs of the same rows.

TRL runs without gradient checkpointing. It loads fp32 weights unless it is told otherwise, so in
bf16 it is timed twice: as it comes, and with bf16 weights.
"""

import itertools
import queue
import sys
import threading
from collections.abc import Iterator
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
from trainer.config import TrainConfig, resolve
from trainer.data import open_data
from trainer.objectives.likelihood import summed_loss

MODEL, RANK, BATCH, STEPS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 8, 4
"""STEPS make an epoch."""


class OursOnChats(Ours):
    def first_loss(self) -> float:
        model, precision = self.engine.model, self.config.precision
        batch = next(model.processor.batches(self.spare(), 2)).to(self.device)
        with model.inference(), autocast(precision, self.device):
            return summed_loss(model(batch), batch.targets, 0).item() / len(batch.targets)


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
                "completion": [{"role": "assistant", "content": target.answer + target.reason}],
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


def compare(scratch: Path, precision: str) -> Iterator[dict[str, Any]]:
    settings = {"task": "vqax", "data": str(scratch / "shards"), "model": MODEL, "lora": RANK}
    settings |= {"batch_size": BATCH, "micro_batch_size": BATCH, "precision": precision}
    config = resolve({**settings, "eval_every": 0, "label_smoothing": 0, "workers": 0})
    rest = itertools.islice(stream(open_data(config).train["vqax"]), STEPS * BATCH, None)
    write_exclusions(scratch / "rest.csv", (("vqax", example.id) for example in rest))
    config = config.replace(exclude=scratch / "rest.csv", out=scratch / "lora")
    peers = {"TRL": config.replace(frozen_fp32=True)}
    peers |= {"TRL with bf16 weights": config} if precision == "bf16" else {}
    with ExitStack() as stack:
        sides = {name: stack.enter_context(started(Trl, each)) for name, each in peers.items()}
        sides["ofax"] = stack.enter_context(started(OursOnChats, config))
        for side in sides.values():
            side("start_training")
        losses = {name: side("first_loss") for name, side in sides.items()}
        if max(losses.values()) - min(losses.values()) > (0.05 if precision == "bf16" else 1e-3):
            raise OfaxError(f"The sides disagree on a loss: {losses}.")
        turns = [{n: side("train", s)[0] for n, side in sides.items()} for s in range(2 * STEPS)]
        for name in peers:
            for case, some in {"first epoch": turns[:STEPS], "later epochs": turns[STEPS:]}.items():
                seconds = ([turn[side] for turn in some] for side in ("ofax", name))
                yield line(f"{case} ({name})", "s per step", *seconds)
            yield line(
                f"memory ({name})", "GiB", *([sides[side]("memory")] for side in ("ofax", name))
            )
