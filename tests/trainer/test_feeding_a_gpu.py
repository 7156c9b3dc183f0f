"""What would leave a GPU idle, or fill it."""

import json
import shutil
import threading
import time

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import ofax
from datasets_wds.stream import chunks
from ofax.common import cache
from ofax.jobs.splits import Selection
from ofax.models import store
from ofax.models.vlm.model import PretrainedVlm
from ofax.models.vlm.processor import ChatProcessor
from tests.helpers import LORA, ROOT, lines, losses, run, settings
from tests.trainer.test_counting import published_shapes
from trainer import loop
from trainer.distributed.ranks import join
from trainer.engine import Engine
from trainer.hardware import choices
from trainer.hardware.footprint import footprint
from trainer.hardware.zero import rank_memory
from trainer.loop import fit


@pytest.fixture
def lora(shards, tiny_qwen, runs):
    return settings(shards, runs / "a", model=str(tiny_qwen), **LORA, lora_start="random")


def test_no_pixels_are_made_on_the_models_thread_and_waiting_for_them_is_logged(
    lora, runs, monkeypatch
):
    config = lora.replace(cache_gb=0, eval_every=4)
    fit(config.replace(out=runs / "plain"))
    threads, make = [], ChatProcessor.make_pixels

    def slowly(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.05)
        return make(*arguments)

    waits, note = [], loop.Meter.note_wait
    monkeypatch.setattr(loop.Meter, "note_wait", lambda *a: (waits.append(a[1]), note(*a)))
    monkeypatch.setattr(ChatProcessor, "make_pixels", slowly)
    monkeypatch.setattr("ofax.models.base.PIXEL_BYTES", 1)

    fit(config)

    assert threads and threading.current_thread() not in threads
    assert min(waits) > 0 and losses(runs / "a") == losses(runs / "plain")


@pytest.mark.long
def test_a_coco_picture_takes_few_operations_and_waits():
    counts = json.loads(run("python", ROOT / "benchmarks/vlm_census.py", "--json").stdout)

    for job in ("LoRA", "evaluate"):
        assert 30 < counts[job]["operations for each picture"] <= 200
        assert 0 < counts[job]["waits for each picture"] <= 2
        assert counts[job]["pictures processed on the main thread"] == 0


def test_the_cache_grows_with_its_disk_and_takes_its_lock_once_for_many(tmp_path, monkeypatch):
    locks, lock = [], cache.FileLock
    monkeypatch.setattr(cache, "FileLock", lambda *a, **k: (locks.append(a), lock(*a, **k))[1])
    small = cache.DiskCache(tmp_path, 3.5 * 104 / 2**30, "features", "a tower")

    small.put_all({key: bytes(100) for key in "abcde"})

    assert len(locks) == 1 and sum(map(small.has, "abcde")) == 3
    for free, capacity in ((10, 20), (300, 150), (5000, 500)):
        usage = shutil.disk_usage(tmp_path)._replace(free=free << 30)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        assert cache.DiskCache(tmp_path / "new", None, "features", "")._capacity == capacity << 30


def test_a_local_judge_has_its_room_before_it_is_loaded(lora, tiny_qwen):
    def held(judge):
        config = lora.replace(reward=["judge"], judge=judge, zero_stage=0)
        return rank_memory(config, footprint(config, on_gpu=True).weights, 1, on_gpu=True).passing

    stored = sum(tensor.nbytes for tensor in load_file(tiny_qwen / "model.safetensors").values())
    assert held(str(tiny_qwen)) - held("openai:far") == pytest.approx(stored)


@pytest.mark.long
def test_under_zero_3_no_lowered_copy_of_a_weight_is_counted(shards, tmp_path):
    published_shapes("qwen2.5", tmp_path)
    how = {"resolution": None, "lora": 0, "precision": "bf16", "max_pixels": 266 * 28**2}
    config = settings(shards, None, model=str(tmp_path), **how)

    two, three = (footprint(config.replace(zero_stage=stage), on_gpu=True) for stage in (2, 3))

    assert two.pass_bytes > 2 * two.weights.trained > 6 * three.pass_bytes


def test_zero_3_gathers_a_transformers_model_in_the_runs_precision(lora, tiny_qwen):
    config = lora.replace(lora=0, precision="bf16", zero_stage=3, eval_every=1, explanations=False)
    weights = footprint(config, on_gpu=True).weights

    held = rank_memory(config, weights, 8, on_gpu=True)

    asked = ofax.load(tiny_qwen, precision="bf16").local.model
    resident = (
        held.stepping
        - 3
        * 4
        * json.loads((ROOT / "ds_config.json").read_text())["zero_optimization"][
            "reduce_bucket_size"
        ]
    )
    assert held.generating - resident == pytest.approx(sum(p.nbytes for p in asked.parameters()))


def test_a_stated_micro_batch_stays_where_the_trial_finds_that_nothing_fits(lora, monkeypatch):
    class Refusing:
        def fits(self, *_, **__):
            return False

    monkeypatch.setattr(choices, "free_memory", lambda _: 0)

    assert (
        choices.fit_to_device(lora.replace(micro_batch_size=4), Refusing(), join()).micro_batch_size
        == 4
    )


def test_better_adapters_are_merged_only_at_the_end_and_serve_meanwhile(lora, runs, monkeypatch):
    config = lora.replace(eval_every=1, explanations=False, keep_best=True)
    monkeypatch.setattr(loop, "is_better", lambda result, _: result["step"] <= 3)
    written, write = [], store.write_tensors
    monkeypatch.setattr(
        store, "write_tensors", lambda path, *a: (written.append(path.name), write(path, *a))
    )
    finish = Engine.finish_export
    monkeypatch.setattr(
        Engine, "finish_export", lambda *a: (shutil.copytree(a[1], runs / "cut"), finish(*a))
    )

    fit(config)

    assert written.count("model.safetensors") == 2
    monkeypatch.undo()
    fit(config.replace(out=runs / "third", eval_every=0, stop_after=3))
    with monkeypatch.context() as patch:  # As if the job were killed just there.
        patch.setattr(Engine, "finish_export", lambda *_: None)
        fit(config.replace(out=runs / "killed", keep_best=False, stop_after=3))
    fit(config.replace(out=runs / "killed", keep_best=False, stop_after=3))
    assert not store.newer_notes(runs / "killed/model")
    third = load_file(runs / "third/model/model.safetensors")
    assert all(
        map(torch.equal, load_file(runs / "a/model/model.safetensors").values(), third.values())
    )
    assert [path.name for path in (runs / "a/model/lora").iterdir()] == ["step-3.safetensors"]
    assert (
        store.model_notes(runs / "cut")["step"] == store.model_notes(runs / "a/model")["step"] == 3
    )
    meanwhile = dict(
        ofax.load(runs / "cut", precision="fp32").local.model.tensors(torch.Tensor.detach)
    )
    torch.testing.assert_close(meanwhile, third)


def test_rewards_draw_a_whole_step_together_and_halve_it_if_they_must(lora, runs, monkeypatch):
    config = lora.replace(reward=["accuracy", "cider"], samples=2, micro_batch_size=2, max_steps=1)
    sizes, generate, most = [], PretrainedVlm.generate, [8]

    def within_memory(model, batch, search):
        sizes.append(len(batch.rows))
        if sizes[-1] > most[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return generate(model, batch, search)

    monkeypatch.setattr(PretrainedVlm, "generate", within_memory)
    fit(config)
    most[0] = 4
    fit(config.replace(out=runs / "tight"))

    assert sizes == [8, 8, 4, 4]
    assert (
        lines(runs / "a/metrics.jsonl")[0]["samples"]
        == lines(runs / "tight/metrics.jsonl")[0]["samples"]
    )


def test_an_evaluations_chunks_fill_its_batches(tmp_path):
    pictures = [Image.new("RGB", (4, 4), (n % 256, n // 256, 0)) for n in range(300)]
    rows = [{"image": each, "question": q, "answer": "a"} for each in pictures for q in "abc"]
    data = ofax.shard(task="mine", source=rows, split="test", out=tmp_path)
    (dataset,) = Selection(data).open().values()

    sizes = [dataset.places_in(chunk) for chunk in chunks(dataset, 256)]

    assert [size.stop - size.start for size in sizes] == [255, 255, 255, 135]


def test_the_pins_leave_cudas_packages_to_the_build_of_torch():
    pins = (ROOT / "constraints.txt").read_text().splitlines()

    assert not [pin for pin in pins if pin.startswith(("nvidia-", "cuda-")) or "+" in pin]
