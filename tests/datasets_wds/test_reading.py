import shutil
import time

import pytest

from datasets_wds.dataset import ShardDataset
from datasets_wds.loader import StepLoader
from datasets_wds.stream import stream
from datasets_wds.workers import prepared_steps
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from sharding.manifest import read_manifest
from sharding.storage import Storage
from tests.helpers import LORA, flags, losses, settings, with_small_disk
from trainer.data import open_data
from trainer.loop import fit


def dataset(root, task="vcr"):
    return ShardDataset(Storage(root), read_manifest(Storage(root), task), "train")


def test_fetching_by_offset_gives_what_streaming_gives(shards):
    data = dataset(shards)

    examples = list(stream(data))

    assert len({example.id for example in examples}) == len(data) == 40
    assert [data[index] for index in range(40)] == examples


@pytest.mark.parametrize("damage", ["cut at a header", "cut inside data", "altered", "gone"])
def test_a_damaged_shard_is_named_and_never_silently_shortened(shards, tmp_path, damage):
    data = dataset(shutil.copytree(shards, tmp_path / "copy"))
    tar, offset = tmp_path / "copy/vcr/train-000000.tar", int(data.records["offset"][2])
    content = tar.read_bytes()
    tar.unlink()
    if damage != "gone":
        middle = offset + 600
        altered = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        tar.write_bytes(
            {"cut at a header": content[:offset], "altered": altered}.get(damage, content[:middle])
        )

    with pytest.raises(OfaxError, match=r"vcr/train-000000\.tar is"):
        list(stream(data))
    with pytest.raises(OfaxError, match=r"vcr/train-000000\.tar is"):
        data[4]


def test_ranks_workers_and_micro_batches_do_not_change_a_steps_examples(shards, tmp_path):
    config = settings(shards, tmp_path)
    data, processor = open_data(config), load_model(config).processor

    def contents(ranks, workers, micro):
        found = {number: [] for number in range(3, 8)}
        for rank in range(ranks):
            loader = StepLoader(
                data.train, data.sampler, processor, range(3, 8), 8, micro, rank, ranks
            )
            with prepared_steps(loader, workers, fork=rank == 0) as steps:
                for step in steps:
                    lengths = []
                    for batch in reversed(step.batches):  # The longest comes first.
                        sources = [row[row != 1].tolist() for row in batch.inputs["source"]]
                        found[step.number] += zip(batch.inputs["image_keys"], sources, strict=True)
                        lengths += map(len, sources)
                    assert lengths == sorted(lengths) and sum(step.examples.values()) == 8
        return {number: sorted(examples) for number, examples in found.items()}

    alone = contents(ranks=1, workers=0, micro=8)

    assert all(len(examples) == 8 for examples in alone.values())
    assert contents(ranks=2, workers=2, micro=2) == alone


@pytest.mark.parametrize("model", ["nano", "qwen"])
def test_pixels_beyond_the_bound_are_made_when_they_are_needed(
    model, shards, tiny_qwen, runs, monkeypatch
):
    how = {"model": str(tiny_qwen), **LORA, "train_vision": True} if model == "qwen" else {}
    config = settings(shards, runs / "roomy", **how, max_steps=2)
    fit(config)
    monkeypatch.setattr("ofax.models.base.PIXEL_BYTES", 100_000 if how else 10_000)

    fit(config.replace(out=runs / "tight", workers=1))

    data, processor = open_data(config), load_model(config).processor
    prompts = map(
        StepLoader(data.train, data.sampler, processor, range(1), 8, 4).prompt,
        data.sampler.step(1, 8),
    )
    held = [row.encoded.picture.pixel_bytes for row in processor.encode_all(prompts)]
    assert 0 < sum(held) <= (100_000 if how else 10_000) and 0 in held
    assert losses(runs / "tight") == losses(runs / "roomy")


class Noting(StepLoader):
    """Leaves a file for each step that a worker has prepared."""

    def load(self, worker=0, workers=1):
        for step in super().load(worker, workers):
            (self.notes / str(step.number)).touch()
            if step.number != self.lost:
                yield step


@pytest.fixture
def loader(shards, tmp_path):
    config = settings(shards, None)
    data = open_data(config)
    loader = Noting(data.train, data.sampler, load_model(config).processor, range(1, 13), 8, 4)
    loader.notes, loader.lost = tmp_path, None
    return loader


def test_workers_look_ahead_by_no_more_than_a_number_of_bytes(loader, monkeypatch):
    monkeypatch.setattr("datasets_wds.workers.LOOK_AHEAD_BYTES", 1)

    with prepared_steps(loader, workers=3) as steps:
        for step in steps:
            time.sleep(0.05)
            prepared = max(int(path.name) for path in loader.notes.iterdir())
            assert prepared <= max(step.number + 1, 3)

    assert step.number == 12


@pytest.mark.parametrize("lost", [5, 12])
def test_a_step_that_never_arrives_is_named(loader, lost):
    loader.lost = lost

    with (
        pytest.raises(OfaxError, match=f"Step {lost} never arrived"),
        prepared_steps(loader, workers=2) as steps,
    ):
        list(steps)


@pytest.mark.long
def test_every_step_arrives_though_none_fits_in_shared_memory(shards, runs):
    how = {"resolution": 256, "max_steps": 6}  # A step has 1.5 MB of pixels.
    fit(settings(shards, runs / "calm", **how))

    done = with_small_disk(
        "/dev/shm", "1m", "ofax", "train", *flags(shards, runs / "a", **how, workers=2)
    )

    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    assert losses(runs / "a") == pytest.approx(losses(runs / "calm"), abs=1e-5)
