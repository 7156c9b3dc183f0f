"""Opens a run's shards, drawing and sharding the demo's first if it has no others."""

import dataclasses
import hashlib
from pathlib import Path

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import TemperatureSampler
from ofax.audits.exclusions import read_exclusions
from ofax.common.cache import DiskCache
from ofax.common.console import log, table
from ofax.common.files import user_cache
from ofax.errors import OfaxError
from ofax.readers.scenes import draw_dataset
from ofax.tasks import COMBINED
from sharding.manifest import MANIFEST, Manifest, fingerprint, read_manifests
from sharding.storage import Storage
from sharding.writer import shard_task
from trainer.settings.choosing import choose, count_steps
from trainer.settings.config import TrainConfig
from trainer.settings.survey import Survey


def make_demo_data(run: Path, seed: int) -> None:
    """Draws `run/source` and shards it into `run/shards`, unless that has been done."""
    if not (run / "source").exists():
        log.info(f"Drawing scenes in {run / 'source'}")
        draw_dataset(run / "source", seed, pointing=True)
    for task in COMBINED:
        if not (run / "shards" / task / MANIFEST).exists():
            shard_task(task, run / "source" / task, run / "shards")


@dataclasses.dataclass(frozen=True)
class Data:
    storage: Storage
    manifests: dict[str, Manifest]
    train: dict[str, ShardDataset]
    sampler: TemperatureSampler
    cache: DiskCache | None
    """Of records from object storage."""

    @property
    def rows(self) -> int:
        """Of training, over all tasks."""
        return sum(map(len, self.train.values()))

    def held_out(self, split: str) -> dict[str, ShardDataset]:
        """That split of each task that has it."""
        return {
            task: ShardDataset(self.storage, manifest, split)
            for task, manifest in self.manifests.items()
            if split in manifest.splits
        }

    def val_rows(self, most: int) -> int:
        """Those that a validation answers, with at most so many of each task, or with 0 all."""
        counts = (
            each.splits["val"].examples for each in self.manifests.values() if "val" in each.splits
        )
        return sum(min(count, most or count) for count in counts)

    def survey(self, config: TrainConfig) -> Survey:
        return Survey(config, self.train, self.val_rows(config.val_rows))

    def fingerprints(self) -> dict[str, object]:
        splits = {
            f"{task}/{name}": split.fingerprint
            for task, manifest in self.manifests.items()
            for name, split in manifest.splits.items()
        }
        for task, dataset in self.train.items():
            if len(dataset.left_out):
                splits[f"{task}/excluded"] = hashlib.sha256(dataset.left_out.tobytes()).hexdigest()
        return {"fingerprint": fingerprint(self.manifests), "splits": splits}

    def describe_mix(self, examples_seen: int) -> str:
        rows = []
        for task, dataset in self.train.items():
            share = self.sampler.share(task)
            epochs = share * examples_seen / len(dataset)
            rows.append([task, f"{len(dataset):,}", f"{share:.1%}", f"{epochs:,.2f}"])
        return table(["task", "examples", "share", "epochs"], rows)


def with_choices(config: TrainConfig) -> TrainConfig:
    """With all that depends on the data and on the model."""
    data = open_data(config.replace(max_epochs_per_task=None))  # That cap needs the run's length.
    return choose(config, data.survey(config))


def open_data(config: TrainConfig) -> Data:
    storage = Storage(config.shards)
    manifests = read_manifests(storage, config.tasks)
    cache = None
    if storage.remote and config.cache_gb != 0:
        folder = config.cache_dir or user_cache("records")
        cache = DiskCache(folder, config.cache_gb, "record", storage.root)
    train = {task: ShardDataset(storage, m, "train", cache) for task, m in manifests.items()}
    excluded = read_exclusions(config.exclude) if config.exclude else {}
    for task, ids in excluded.items():
        if task in train:
            train[task].leave_out(ids)
            if not len(train[task]):
                raise OfaxError(f"{config.exclude} lists every training row of {task}. Shorten it.")
    sizes = {task: len(dataset) for task, dataset in train.items()}
    sampler = TemperatureSampler(sizes, config.temperature, config.seed, config.task_weights())
    if cap := config.max_epochs_per_task:
        budget = count_steps(config, sum(sizes.values()), config.batch_size) * config.batch_size
        if budget >= cap * sum(sizes.values()) + config.batch_size:
            raise OfaxError(
                f"This run makes {budget / sum(sizes.values()):.3g} passes over the data, so no "
                f"mix keeps each task to {cap:g}. Shorten it, or raise --max-epochs-per-task."
            )
        sampler = sampler.capped(cap, budget)
    if config.rows_per_picture > 1:
        pictures = {task: dataset.rows_of_each_record() for task, dataset in train.items()}
        sampler = sampler.together(config.rows_per_picture, pictures)
    return Data(storage, manifests, train, sampler, cache)
