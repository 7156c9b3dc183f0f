"""Every layout shards, and the same rows give the same prompts wherever they came from."""

import base64
import csv
import json
import re
import resource
import shutil
import struct
import subprocess
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream
from ofax.errors import OfaxError
from ofax.evaluation.rows import make_row
from ofax.models.boxes import scaled_boxes
from ofax.models.ofa.processor import spell_boxes
from ofax.readers import read_task
from ofax.readers.assets import Assets
from ofax.records import Prediction
from ofax.tasks import get_task
from sharding.storage import Storage
from sharding.writer import shard_task
from tests.helpers import BIN, SAMPLES, environment, ofax

IMAGES = [SAMPLES / "images", SAMPLES / "vcr"]


def sharded(task, source, out, split="test"):
    manifest = shard_task(task, SAMPLES / source, out, images=IMAGES).manifest
    return list(stream(ShardDataset(Storage(out), manifest, split)))


def taught(examples):
    """What a model would see and learn, boxes included."""
    found = []
    for example in examples:
        task, bins = get_task(example.task), scaled_boxes(example, (1, 1), 999)
        target = task.target(example)
        found.append(
            (
                spell_boxes(task.text(example), bins),
                target.answer,
                spell_boxes(target.explanation, bins),
            )
        )
    return found


@pytest.mark.parametrize(
    ("task", "reference", "source", "rows"),
    [
        ("vqax", "evil/vqax", "vqax_original", 3),
        ("vqax", "evil/vqax", "nlxgpt/VQA-X", 3),
        ("vqax", "evil/vqax", "ofax_tsv", 3),
        ("vqax", "evil/vqax", "ofax_tsv/unified_test.tsv", 1),
        ("esnlive", "evil/esnlive", "evil/esnlive/esnlive_test.json", 4),
        ("esnlive", "evil/esnlive", "nlxgpt/eSNLI-VE", 4),
        ("esnlive", "evil/esnlive", "ofax_tsv", 4),
        ("esnlive", "evil/esnlive", "ofax_tsv/unified_test.tsv", 2),
        ("vcr", "evil/vcr", "nlxgpt/VCR", 3),
        ("vcr", "evil/vcr", "ofax_tsv", 3),
        ("vcr", "evil/vcr", "ofax_tsv/unified_test.tsv", 1),
    ],
)
def test_the_same_rows_give_the_same_prompts_and_targets(tmp_path, task, reference, source, rows):
    expected = taught(sharded(task, reference, tmp_path / "a"))
    if source == "nlxgpt/VQA-X":  # It lower-cases explanations.
        expected = [(text, answer, explanation.lower()) for text, answer, explanation in expected]

    found = taught(sharded(task, source, tmp_path / "b"))

    assert len(set(found)) == rows and set(found) <= set(expected)


def test_raw_votes_are_normalised_counted_and_reach_the_scorer(tmp_path):
    sport, _, flower = sharded("vqax", "vqax_original", tmp_path)

    assert sport.answers == {"table tennis": 1.0, "ping pong": 0.9}  # "ping-pong" counts too.
    row = make_row(flower, Prediction("", "", "", ""))
    assert (row.example.votes, row.majority_answer) == ({"tulip": 8, "poppy": 1, "": 1}, "tulip")


def test_a_tsvs_answers_merge_by_id_wherever_they_stand(tmp_path, capsys):
    lines = (SAMPLES / "ofax_tsv/test_x.tsv").read_text().splitlines(keepends=True)
    (tmp_path / "test_x.tsv").write_text("".join(lines[::2] + lines[1::2]))

    assert (
        ofax(
            "shard", "--task", "vqax", "--source", tmp_path / "test_x.tsv", "--out", tmp_path / "a"
        )
        == 0
    )

    shown = capsys.readouterr()
    assert "6 rows read, 3 kept" in shown.out and "one of VQA-X's three references" in shown.err
    assert sharded("vqax", tmp_path / "test_x.tsv", tmp_path / "b")[1].answers == {
        "no": 1.0,
        "yes": 0.3,
    }
    assert sharded("vqax", "ofax_tsv", tmp_path / "c", "val")[1].answers == {
        "autumn": 1.0,
        "fall": 0.9,
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {3: "The baker\nis asleep."}, "expected 6 or 7 cells"),
        (lambda c: {2: f"b'{c[2]}'"}, "without b'...'"),
        (lambda c: {2: c[2][:-41]}, "whole file in base64"),
        (
            lambda c: {2: base64.b64encode(base64.urlsafe_b64decode(c[2])[:-30]).decode()},
            "Replace it",
        ),
    ],
)
def test_a_broken_tsv_row_is_named_by_line_and_id(tmp_path, change, message):
    rows = [
        line.split("\t")
        for line in (SAMPLES / "ofax_tsv/esnlive_test.tsv").read_text().splitlines()
    ]
    for place, value in change(rows[1]).items():
        rows[1][place] = value
    (tmp_path / "test.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))

    with pytest.raises(
        OfaxError, match=rf"test.tsv, line 2 \(id 9900000001.jpg#0r1c\): .*{message}"
    ):
        shard_task("esnlive", tmp_path / "test.tsv", tmp_path / "out")


def test_the_neighbouring_datasets(tmp_path):
    choice = sharded("aokvqa", "aokvqa", tmp_path, "val")[0]
    direct = sharded("aokvqa-direct", "aokvqa", tmp_path, "val")
    original, cut = (
        taught(sharded("actx", source, tmp_path))[0] for source in ("actx", "nlxgpt/ACT-X")
    )

    assert taught([choice]) == [
        ("Why is the road shiny? choices: ice; rain; oil; paint", "rain", "Puddles line the kerb")
    ]
    assert [example.answers for example in direct] == [{"rain": 1, "wet": 1}, {"breakfast": 1}]
    assert original == (
        "What activity is this?",
        "rowing, stationary",
        "He pulls a handle while seated",
    )
    assert cut[:2] == ("What activity is this?", "rowing")


def test_lists_without_the_official_vcr_files_say_what_is_needed(tmp_path):
    with pytest.raises(OfaxError, match="Add the folder of those official files"):
        shard_task("vcr", SAMPLES / "nlxgpt/VCR", tmp_path, images=[SAMPLES / "images"])


def test_a_damaged_split_is_not_taken_for_an_absent_one(tmp_path):
    source = shutil.copytree(SAMPLES / "evil/vqax", tmp_path / "source")
    (source / "val_x.json").write_text("<html>Quota exceeded</html>")

    with pytest.raises(OfaxError, match=r"val_x\.json is in none of the layouts"):
        shard_task("vqax", source, tmp_path / "out", images=IMAGES)


FILES = [
    ("vqax", "vqax_original", "textual/test_exp_anno.json"),
    ("vqax", "vqax_original", "v2_mscoco_val2014_annotations.json"),
    ("vqax", "nlxgpt/VQA-X", "vqaX_test.json"),
    ("vqax", "ofax_tsv", "test_x.tsv"),
    ("esnlive", "nlxgpt/eSNLI-VE", "esnlive_test.json"),
    ("vcr", "ofax_tsv", "vcr_test_split.tsv"),
    ("vcr", "vcr", "train.jsonl"),
    ("aokvqa", "aokvqa", "aokvqa_v1p0_val.json"),
    ("actx", "actx", "exp_test_split.json"),
]


@pytest.mark.parametrize(("task", "folder", "name"), FILES)
@given(
    place=st.floats(0, 1),
    length=st.integers(0, 8),
    junk=st.sampled_from([b"", b'"', b"\t", b"\n", b"0", b"\xff", b"[]", b"null", b"}"]),
)
def test_any_damage_gives_the_undamaged_rows_or_our_error(
    tmp_path_factory, task, folder, name, place, length, junk
):
    def rows(source):
        return [row.example for row in read_task(task, [source], Assets([SAMPLES / "vcr"]))]

    copy = shutil.copytree(SAMPLES / folder, tmp_path_factory.mktemp("damaged") / "source")
    data, whole = (copy / name).read_bytes(), rows(copy)
    start = int(place * len(data))
    (copy / name).write_bytes(data[:start] + junk + data[start + length :])

    try:
        found = rows(copy)
    except OfaxError as error:
        assert str(copy) in str(error)
    except AttributeError:  # A `Dropped`: the damage made a row another task's, which is counted.
        assert name.endswith(".tsv")
    else:
        if junk == b"\xff":  # It is then a whole file in another encoding, which has other accents.
            found, whole = (
                [re.sub(r"[^ -~]", "", repr(r)) for r in rows] for rows in (found, whole)
            )
        assert len(found) == len(whole) and sum(row not in whole for row in found) <= 1


def test_a_decompression_bomb_is_refused_in_a_gigabyte(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40_000, 40_000, 8, 6, 0, 0, 0))
    (tmp_path / "a.jpg").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**7)))
    )
    row = {"question_id": 1, "img_id": "a", "sent": "?", "label": {"a": 1}, "explanation": ["b"]}
    (tmp_path / "val_x.json").write_text(json.dumps([row]))

    done = subprocess.run(
        [BIN / "ofax", "shard", "--task", "vqax", "--source", tmp_path, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        env=environment(),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1 and "a.jpg has over 120,000,000 pixels" in done.stderr


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_reads_the_same_after_a_spreadsheet_saved_it(tmp_path, quoting):
    clean = SAMPLES / "ofax_tsv/esnlive_test.tsv"
    with (tmp_path / "test.tsv").open("w") as file:
        writer = csv.writer(file, delimiter="\t", quoting=quoting, lineterminator="\t\r\n")
        writer.writerows(line.split("\t") for line in clean.read_text().splitlines())

    saved = sharded("esnlive", tmp_path / "test.tsv", tmp_path / "a")

    assert saved == sharded("esnlive", clean, tmp_path / "b")


def test_a_task_is_found_at_the_end_of_tsvs_that_were_joined(tmp_path):
    first, last = (SAMPLES / f"ofax_tsv/{name}.tsv" for name in ("test_x", "esnlive_test"))
    (tmp_path / "test.tsv").write_text("\n" + first.read_text() * 40 + last.read_text())

    joined = sharded("esnlive", tmp_path / "test.tsv", tmp_path / "a")

    assert joined == sharded("esnlive", last, tmp_path / "b")
