import shutil

import pytest

from datasets_wds.dataset import ShardDataset
from datasets_wds.loader import StepLoader
from datasets_wds.stream import stream
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from sharding.manifest import read_manifest
from sharding.storage import Storage
from tests.helpers import settings
from trainer.data import open_data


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
            with loader.start(workers, fork=rank == 0) as steps:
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
