import json
import shutil
import signal

import pytest
import webdataset

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream
from ofax.errors import OfaxError
from sharding.manifest import read_manifest
from sharding.storage import Storage
from sharding.writer import shard_task
from tests.helpers import SAMPLES, ofax, run


@pytest.fixture
def source(scenes, tmp_path):
    return shutil.copytree(scenes / "vqax", tmp_path / "source")


def edit(source, change):
    rows = json.loads((source / "train_x.json").read_text())
    change(rows)
    (source / "train_x.json").write_text(json.dumps(rows))


def test_stock_webdataset_reads_each_image_once_with_its_bytes_untouched(scenes, shards):
    tars = sorted(map(str, shards.glob("vqax/train-*.tar")))

    samples = list(webdataset.WebDataset(tars, shardshuffle=False))

    assert len(tars) > 1 and tars[0].endswith("train-000000.tar") and len(samples) == 20
    for sample in samples:
        first, second = json.loads(sample["json"])["examples"]
        number = int(first["id"]) // 1000
        assert int(second["id"]) == 1000 * number + 1
        assert sample["jpg"] == (scenes / f"vqax/images/scene_{number:06d}.jpg").read_bytes()


def test_ids_with_dots_and_hashes_come_back_from_a_nested_zip(tmp_path):
    images = [SAMPLES / "images/flickr30k_kaggle.zip"]
    manifest = shard_task("esnlive", SAMPLES / "evil/esnlive", tmp_path, images=images).manifest

    ids = [example.id for example in stream(ShardDataset(Storage(tmp_path), manifest, "test"))]

    assert list(manifest.splits) == ["test"]
    assert ids == [*(f"9900000001.jpg#{t}" for t in ("0r1c", "0r1e", "2r1n")), "99000002.jpg#4r2n"]


def test_the_fingerprint_follows_content_and_nothing_else(source, shards, tmp_path):
    def rename_and_reorder(rows):
        rows.reverse()
        for row in rows:
            shutil.copy(
                source / f"images/{row['img_id']}.jpg", source / f"{row['question_id']}.jpg"
            )
            row["img_id"] = str(row["question_id"])

    original = read_manifest(Storage(shards), "vqax")
    edit(source, rename_and_reorder)
    assert shard_task("vqax", source, tmp_path / "a").manifest.fingerprint == original.fingerprint
    again = shard_task("vqax", source, tmp_path / "b", workers=1).manifest
    assert again == read_manifest(Storage(tmp_path / "a"), "vqax")

    edit(source, lambda rows: rows[0].update(label={"other": 1}))
    assert shard_task("vqax", source, tmp_path / "a").manifest.fingerprint != original.fingerprint


def test_two_questions_under_one_id_are_refused_and_a_repeat_is_counted(source, tmp_path):
    edit(source, lambda rows: rows.append(rows[0]))
    assert shard_task("vqax", source, tmp_path / "a").dropped.total() == 1

    edit(source, lambda rows: rows[-1].update(sent="Another question?"))
    with pytest.raises(OfaxError, match=r"row 41: the id 1000 already belongs to .*row 1\."):
        shard_task("vqax", source, tmp_path / "a")


def test_all_bad_images_are_reported_at_once_and_the_old_shards_stay(source, tmp_path, capsys):
    before = shard_task("vqax", source, tmp_path / "out").manifest
    (source / "images/scene_000002.jpg").unlink()
    (source / "images/scene_000005.jpg").write_bytes(b"junk")

    assert ofax("shard", "--task", "vqax", "--source", source, "--out", tmp_path / "out") == 1

    message = capsys.readouterr().err
    assert "train_x.json, row 3: scene_000002.jpg is missing" in message
    assert "train_x.json, row 9: scene_000005.jpg is not a" in message
    assert read_manifest(Storage(tmp_path / "out"), "vqax") == before

    assert (
        ofax("shard", "--task", "vqax", "--source", source, "--out", tmp_path / "out", "--skip-bad")
        == 0
    )

    assert "52 rows read, 48 kept, 4 dropped" in capsys.readouterr().out
    listed = (tmp_path / "out/vqax-bad-images.csv").read_text().splitlines()
    assert [line.partition(",")[0] for line in listed] == ["id", "2000", "2001", "5000", "5001"]


def test_sharding_into_the_raw_files_own_folder_is_refused(scenes):
    with pytest.raises(OfaxError, match="holds other files"):
        shard_task("vqax", scenes / "vqax", scenes)


def test_a_killed_run_leaves_nothing_that_passes_for_finished(source, tmp_path, capsys):
    out = tmp_path / "out"
    die_at_the_last_moment = (
        "import os, pathlib, sharding.manifest as m, sharding.writer as w;"
        "m.write_json = lambda *_: os.kill(os.getpid(), 9);"
        f"w.shard_task('vqax', pathlib.Path({str(source)!r}), pathlib.Path({str(out)!r}))"
    )

    assert run("python", "-c", die_at_the_last_moment).returncode == -signal.SIGKILL

    assert not list(out.glob("[!.]*")) and ofax("inspect", out) == 1
    assert "no finished shards" in capsys.readouterr().err
    assert shard_task("vqax", source, out).manifest.splits["train"].examples == 40


def test_inspect_counts_and_verify_finds_one_changed_byte(shards, tmp_path, capsys):
    copy = shutil.copytree(shards, tmp_path / "copy")
    assert ofax("inspect", copy, "--json", "--verify") == 0
    train = json.loads(capsys.readouterr().out)["tasks"]["vcr"]["train"]
    assert (train["examples"], train["images"]) == (40, 20)

    with (copy / "vcr/val-000000.tar").open("r+b") as file:
        file.seek(700)
        file.write(b"\x07\x07")

    assert ofax("inspect", copy, "--verify") == 1
    assert "vcr/val-000000.tar has been altered" in capsys.readouterr().err


def test_shards_of_a_later_format_ask_for_an_upgrade(shards, tmp_path):
    (tmp_path / "vqax").mkdir()
    (tmp_path / "vqax/manifest.json").write_text('{"format_version": 99}')

    with pytest.raises(OfaxError, match="Upgrade"):
        read_manifest(Storage(tmp_path), "vqax")


def test_the_real_sample_is_whole_and_barely_larger_than_its_images(sample, tmp_path, capsys):
    source = sample / "data/evil-mini"
    assert ofax("shard", "--task", "combined", "--source", source, "--out", tmp_path) == 0
    capsys.readouterr()

    assert ofax("inspect", tmp_path, "--json") == 0

    tasks = json.loads(capsys.readouterr().out)["tasks"]
    counts = {
        task: [split["examples"] for split in splits.values()] for task, splits in tasks.items()
    }
    assert counts == {"vqax": [176, 40, 33], "esnlive": [2838, 387, 488], "vcr": [187, 42, 52]}
    stored = sum(path.stat().st_size for path in tmp_path.glob("*/*"))
    assert stored < 1.2 * sum(path.stat().st_size for path in source.rglob("*.jpg"))
