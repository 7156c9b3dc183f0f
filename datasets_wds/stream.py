"""A whole split in order, through the webdataset library.

A split is cut into chunks that depend on the data and the batch size. Ranks divide them, so any
number of ranks forms the same batches, and each example is seen once.
"""

import io
import itertools
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

from webdataset.tariterators import group_by_keys, tar_file_expander

from datasets_wds.dataset import REMOTE_READS, ShardDataset
from ofax.common.images import image_size
from ofax.common.threads import ordered_map
from ofax.records import Example
from sharding.record import decode_examples

CHUNK_EXAMPLES = 128
_REMOTE_RECORDS = 2000


def chunks(dataset: ShardDataset, batch_size: int = 1) -> list[range]:
    """Runs of neighbouring records, each within one tar. A large batch takes one whole."""
    shards, counts = dataset.records["shard"].tolist(), dataset.records["examples"].tolist()
    found, start, examples = [], 0, 0
    for stop in range(1, len(counts) + 1):
        examples += counts[stop - 1]
        is_full = examples >= CHUNK_EXAMPLES
        if batch_size > CHUNK_EXAMPLES:
            is_full = examples + sum(counts[stop : stop + 1]) > batch_size
        if is_full or stop == len(counts) or shards[stop] != shards[start]:
            found.append(range(start, stop))
            start, examples = stop, 0
    return found


def read_chunk(dataset: ShardDataset, chunk: range) -> list[Example]:
    first, last = dataset.records[chunk[0]], dataset.records[chunk[-1]]
    start, name = int(first["offset"]), dataset.shard_name(chunk[0])
    data = dataset.read(name, start, int(last["offset"]) + int(last["size"]) - start)
    # Nothing is left to webdataset's decoders, some of which unpickle.
    samples = []
    with suppress(tarfile.TarError, ValueError):  # `unpack` names the first record that is lost.
        for sample in group_by_keys(tar_file_expander([{"url": name, "stream": io.BytesIO(data)}])):
            samples.append({key: value for key, value in sample.items() if key[:2] != "__"})
    padded = itertools.chain(samples, itertools.repeat({}))
    return [example for record in chunk for example in dataset.unpack(record, next(padded))]


def read_chunks(dataset: ShardDataset, wanted: Iterable[range]) -> Iterator[list[Example]]:
    """Each chunk's examples; the next chunk is read while this one is in use."""
    return ordered_map(lambda chunk: read_chunk(dataset, chunk), wanted, threads=1, ahead=1)


def without_images(dataset: ShardDataset) -> Iterator[Example]:
    """Every example in order, but quickly: the images are skipped, and nothing is checked."""
    return itertools.chain.from_iterable(_texts_by_record(dataset))


def _texts_by_record(dataset: ShardDataset) -> Iterator[list[Example]]:
    for name, file in _members(dataset):
        if name.endswith(".json"):
            yield decode_examples(dataset.task, {"json": file.read()})


def training_texts(of_task: ShardDataset) -> Iterator[Example] | None:
    """The training rows of a dataset's task, if it has any, for what their texts show."""
    if "train" not in of_task.manifest.splits:
        return None
    return itertools.chain.from_iterable(training_records(of_task))


def training_records(of_task: ShardDataset) -> Iterator[list[Example]]:
    """Object storage would send every picture along, so there an even sample of them does."""
    train = ShardDataset(of_task.storage, of_task.manifest, "train")
    if not train.storage.remote or len(train.records) <= _REMOTE_RECORDS:
        return _texts_by_record(train)
    places = (len(train.records) * at // _REMOTE_RECORDS for at in range(_REMOTE_RECORDS))
    records = (range(place, place + 1) for place in places)
    return ordered_map(lambda one: read_chunk(train, one), records, REMOTE_READS, REMOTE_READS)


def with_image_sizes(dataset: ShardDataset) -> Iterator[tuple[Example, tuple[int, int]]]:
    """The same, with the size of each one's pictures side by side. Only headers are read."""
    for _, members in itertools.groupby(_members(dataset), lambda pair: pair[0].partition(".")[0]):
        examples: list[Example] = []
        sizes = []
        for name, file in members:
            if name.endswith(".json"):
                examples = decode_examples(dataset.task, {"json": file.read()})
            else:
                sizes.append(image_size(file))
        widths, heights = zip(*sizes or [(1, 1)], strict=True)
        yield from ((example, (sum(widths), max(heights))) for example in examples)


def _members(dataset: ShardDataset) -> Iterator[tuple[str, IO[bytes]]]:
    for shard in dataset.split.shards:
        system, path = dataset.storage.locate(f"{dataset.task}/{shard.name}")
        with system.open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if content := archive.extractfile(member):
                    yield member.name, content


def stream(dataset: ShardDataset) -> Iterator[Example]:
    examples = itertools.chain.from_iterable(read_chunks(dataset, chunks(dataset)))
    return itertools.islice(examples, dataset.limit)
