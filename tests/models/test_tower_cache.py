"""A frozen tower encodes a picture once, and nothing but speed depends on that."""

import os
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import ofax
from ofax.common.cache import DiskCache
from ofax.models.vlm.vision import FrozenTower
from tests import helpers
from tests.helpers import LORA, fit_on_two_ranks, flags, lines, losses, settings, with_small_disk
from trainer.loop import fit
from tuning.folder import Trial, open_sweep
from tuning.space import Space

PICTURES = 20
"""In the training split, each with two questions. The val split has 3."""
TWO_EPOCHS = {
    **LORA,
    "max_steps": 10,
    "eval_every": 5,
    "explanations": False,
    "rows_per_picture": 1,
}


@pytest.fixture
def encoded(monkeypatch):
    """The keys of the pictures that a tower was run on."""
    keys, encode = [], FrozenTower._encode

    def noting(tower, pictures, *more):
        keys.extend(picture.key for picture in pictures)
        return encode(tower, pictures, *more)

    monkeypatch.setattr(FrozenTower, "_encode", noting)
    return keys


def entries(folder):
    return sorted(folder.glob("ofax-cache/*.features"))


def results(run):
    validations = [row["tasks"] for row in lines(run / "validation.jsonl")]
    return losses(run), validations


def test_a_run_is_the_same_whether_its_cache_is_cold_warm_damaged_full_or_off(
    shards, tiny_qwen, runs, encoded
):
    def train(name, **cache):
        encoded.clear()
        fit(settings(shards, runs / name, model=str(tiny_qwen), **TWO_EPOCHS, **cache))
        return results(runs / name), len(encoded)

    off, encodings = train("off", cache_gb=0)
    assert encodings > 3 * PICTURES
    assert train("cold", cache_dir=runs / "kept") == (off, PICTURES + 3)
    assert train("warm", cache_dir=runs / "kept") == (off, 0)

    cut, flipped, empty, *_ = entries(runs / "kept")
    size = cut.stat().st_size
    os.truncate(cut, size - 1)
    flipped.write_bytes(flipped.read_bytes()[:-99] + b"\1" * 99)
    empty.write_bytes(b"")
    assert train("damaged", cache_dir=runs / "kept") == (off, 3)
    assert train("mended", cache_dir=runs / "kept") == (off, 0)

    full, encodings = train("full", cache_dir=runs / "small", cache_gb=10.5 * size / 2**30)
    assert (
        full == off and len(entries(runs / "small")) == 10 and PICTURES < encodings < 3 * PICTURES
    )


def test_a_runs_own_cache_serves_its_resume_and_goes_when_it_finishes(
    shards, tiny_qwen, runs, encoded
):
    config = settings(shards, runs / "a", model=str(tiny_qwen), **LORA, max_steps=10, zero_stage=3)

    fit(config.replace(stop_after=5))
    assert len(entries(runs / "a/tower-cache")) == PICTURES
    fit(config)

    assert len(encoded) == PICTURES and not (runs / "a/tower-cache").exists()


def test_a_sweeps_trials_share_its_cache(shards, tiny_qwen, runs, encoded):
    (runs / "sweep").mkdir()
    open_sweep(runs / "sweep", {})
    base = settings(shards, None, model=str(tiny_qwen), **LORA, max_steps=5)
    space = Space(base, {"lr": [1e-3, 1e-2], "batch_size": [8]})

    for point in space.grid(None):
        fit(space.config(point, Trial.at(runs / "sweep", point).path))

    assert len(encoded) == len(entries(runs / "sweep/tower-cache")) == PICTURES


@pytest.mark.long
def test_ranks_share_one_cache_and_zero_3_skips_the_tower(shards, tiny_qwen, runs, encoded):
    config = settings(
        shards, runs / "one", model=str(tiny_qwen), **LORA, max_steps=10, cache_dir=runs / "kept"
    )
    divide_all = runs / "ds.json"
    divide_all.write_text(
        '{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}'
    )

    fit_on_two_ranks(
        runs, [config.replace(out=runs / "two", deepspeed_config=divide_all, workers=1)]
    )
    fit(config)

    assert not encoded and len(entries(runs / "kept")) == PICTURES
    assert losses(runs / "two") == pytest.approx(losses(runs / "one"), abs=1e-4)


def test_an_entry_belongs_to_the_tower_the_connector_the_settings_and_the_precision(
    shards, tiny_qwen, runs, encoded
):
    def evaluate(model, **how):
        encoded.clear()
        out = runs / f"eval-{time.monotonic_ns()}"
        how = {"precision": "fp32", "cache_dir": runs / "kept", "max_new_tokens": 3, **how}
        ofax.evaluate(
            model=model, data=shards, task="vqax", split="val", out=out, metrics=[], **how
        )
        return len(encoded), lines(out / "predictions.jsonl")

    def with_changed(part):
        folder = shutil.copytree(tiny_qwen, runs / part)
        tensors = load_file(folder / "model.safetensors")
        tensors[next(name for name in tensors if part in name)] += 1
        save_file(tensors, folder / "model.safetensors")
        return folder

    fit(
        settings(
            shards, runs / "a", model=str(tiny_qwen), **LORA, eval_every=4, cache_dir=runs / "kept"
        )
    )

    assert evaluate(runs / "a") == (0, evaluate(runs / "a", cache_dir=None)[1])
    assert evaluate(tiny_qwen)[0] == evaluate(with_changed("embed_tokens"))[0] == 0
    assert evaluate(with_changed("patch_embed"))[0] == evaluate(with_changed("merger"))[0] == 3
    assert (
        evaluate(tiny_qwen, max_pixels=32 * 32)[0] == evaluate(tiny_qwen, precision="bf16")[0] == 3
    )


def test_a_cache_that_would_do_nothing_says_so_and_the_server_takes_none(
    trained, tiny_qwen, tmp_path, capsys
):
    ofax.load(trained, cache_dir=tmp_path)
    ofax.load(tiny_qwen, cache_gb=5)

    assert helpers.ofax("serve", "--model", tiny_qwen, "--cache-dir", tmp_path) == 2

    message = capsys.readouterr().err
    assert "`cache_dir` does nothing" in message and "`cache_gb` does nothing" in message


@given(fitting=st.integers(1, 30), order=st.randoms(), shuffle=st.booleans())
def test_every_pass_of_every_job_hits_in_proportion_to_what_fits(
    tmp_path_factory, fitting, order, shuffle
):
    folder, keys, hits = tmp_path_factory.mktemp("cache"), list(map(str, range(30))), []
    for _job in range(3):
        cache = DiskCache(folder, fitting * 104 / 2**30, "features", "a tower")
        order.shuffle(keys if shuffle else [])
        missed = [key for key in keys if cache.get(key) is None and not cache.put(key, bytes(100))]
        hits.append(30 - len(missed))

    assert hits == [0, fitting, fitting]


def test_entries_that_look_abandoned_give_way_and_a_users_files_stay(tmp_path):
    def fill(group, keys, age=0):
        cache = DiskCache(tmp_path, 4 * 104 / 2**30, "features", group)
        for key in keys:
            cache.put(key, bytes(100))
        for path in entries(tmp_path):
            os.utime(path, (time.time() - age,) * 2)
        return sum(map(cache.has, keys))

    (tmp_path / "mine.features").write_bytes(bytes(1000))

    assert fill("old tower", "abcd", age=60) == 4
    assert fill("new tower", "abcd", age=60) == 4
    assert fill("new tower", "efgh", age=8 * 24 * 3600) == 0
    assert fill("new tower", "efgh") == 4
    assert (tmp_path / "mine.features").exists()


@pytest.mark.long
def test_a_disk_that_the_cache_has_filled_still_takes_the_checkpoint(tiny_qwen, runs, tmp_path):
    """The run needs about 1.3 MB, and its pictures' features would take 1.9."""
    rows = [
        {
            "image": Image.new("RGB", (64, 64), (n % 256, n // 256, 0)),
            "question": "What?",
            "answer": "red",
            "split": "train",
        }
        for n in range(480)
    ]
    data = ofax.shard(task="mine", source=rows, out=tmp_path / "shards").folder
    how = {
        **LORA,
        "task": "mine",
        "model": tiny_qwen,
        "max_steps": 10,
        "batch_size": 48,
        "micro_batch_size": 48,
    }
    (tmp_path / "disk").mkdir()
    command = ["ofax", "train", *flags(data, tmp_path / "disk/run", **how)]

    done = with_small_disk(
        tmp_path / "disk", "1800k", *command, MLFLOW_TRACKING_URI=f"sqlite:///{runs}/mlflow.db"
    )

    assert done.returncode == 0 and "has filled its disk" in done.stderr, done.stderr[-3000:]
    assert "Finished at step 10" in done.stdout
