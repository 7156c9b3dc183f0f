"""Published checkpoints load, in every form that they come in, and nothing else does."""

import argparse
import collections
import csv
import json
import os
import pathlib
import re

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from transformers import BartTokenizer

from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.ofa.config import Conventions
from ofax.models.options import ModelOptions
from tests.helpers import REFERENCE, ROOT, ofax
from tests.models.goldens import arrays, golden_batch, greedy, logit_error, unpadded
from tests.reference import seeded
from trainer.settings.config import resolve

pytestmark = pytest.mark.xdist_group("convert")
TABLE = "encoder.embed_tokens.weight"


@pytest.fixture(scope="module")
def weights():
    return seeded.state_dict("tiny")


def load(source, **options):
    return load_model(ModelOptions(model=str(source), **options)).eval()


def save_fairseq(path, state, task="unify_explanation", extra=None, legacy=False, **flags):
    model = argparse.Namespace(arch="ofa_tiny", **flags)
    config = {"model": model, "task": {"_name": task, "patch_image_size": 256}}
    saved = {
        "args": None,
        "cfg": config,
        "model": state,
        "extra_state": extra or {"best": np.float64(1)},
    }
    torch.save(saved, path, _use_new_zipfile_serialization=not legacy)
    return path


def save_hub(folder, state, rename):
    with (REFERENCE / "keys/hub_renames.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t") if rename else ():
            old, new = (
                re.escape(row["fairseq"]).replace("N", r"(\d+)"),
                row["hub"].replace("N", r"\1"),
            )
            state = {re.sub(old, new, name): value for name, value in state.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text((REFERENCE / "keys/hub_config_base.json").read_text())
    torch.save(state, folder / "pytorch_model.bin")
    return folder


def assert_golden(model, ids):
    golden = arrays("tiny")
    batch = golden_batch(golden)
    with model.inference():
        assert logit_error(model(batch), golden) < 1e-4
        assert greedy(model, batch) == unpadded(golden[ids])


def test_a_vqax_checkpoint_opens_with_its_average_except_to_train_on(weights):
    path, name = REFERENCE / "fairseq_mini.pt", "encoder.layer_norm.bias"
    training = resolve({"task": "vqax", "data": "d", "model": str(path), "trained_on": "vqax"})

    asked, other = load(path, trained_on="vqax"), load(path, trained_on="vcr")

    assert torch.equal(asked.state_dict()[name][:-1], weights[name][1:])
    for plain in (other, load_model(training), load(path, trained_on="vqax", ema=False)):
        assert torch.equal(plain.state_dict()[name], weights[name])


def test_the_authors_own_file_loads_with_its_conventions_and_its_average(weights):
    name = "encoder.layer_norm.bias"

    model, average = (load(REFERENCE / "fairseq_mini.pt", ema=ema) for ema in (False, True))

    assert torch.equal(model.state_dict()[name], weights[name])
    assert torch.equal(average.state_dict()[name][:-1], weights[name][1:])
    assert (model.config.size, model.config.resolution) == ("tiny", 64)
    assert model.config.conventions == Conventions(
        boxes="text",
        source_words=120,
        explanation_tokens=120,
        start_tokens=2,
        whole_word_because=False,
    )
    assert all(
        p.is_contiguous() and p.untyped_storage().nbytes() == p.nbytes for p in model.parameters()
    )


def test_an_ofa_x_file_says_what_its_authors_evaluation_would_even_after_conversion(
    weights, tmp_path
):
    path = save_fairseq(tmp_path / "a.pt", weights, legacy=True)

    assert ofax("convert", path, "--out", tmp_path / "folder") == 0

    assert_golden(load(tmp_path / "folder"), "greedy_two_bos_ids")


@pytest.mark.parametrize(("rename", "trained_on"), [(True, None), (False, "vcr")])
def test_a_hub_folder_loads_in_either_naming(weights, tmp_path, rename, trained_on):
    model = load(save_hub(tmp_path, weights, rename), resolution=256, trained_on=trained_on)

    assert_golden(model, "greedy_two_bos_ids" if trained_on else "greedy_ids")


def test_what_released_files_may_lack_or_add_is_tolerated(weights, tmp_path, capsys):
    absent = (
        "decoder.embed_tokens",
        "decoder.output_projection",
        "decoder.image_",
        "decoder.code_",
    )
    state = {name: value.half() for name, value in weights.items() if not name.startswith(absent)}
    state["classification_heads.a.weight"] = torch.zeros(2)
    state["encoder.embed_image_positions.weight"] = state["encoder.embed_image_positions.weight"][
        :1025
    ]

    assert (
        ofax("convert", save_fairseq(tmp_path / "a.pt", state, "caption"), "--out", tmp_path / "m")
        == 0
    )

    assert "1,025 rows; appending 740" in capsys.readouterr().err
    model = load(tmp_path / "m")
    assert (model.config.resolution, model.config.conventions) == (
        480,
        Conventions(tidies_own_tasks=False),
    )
    assert torch.equal(model.encoder.embed_tokens.weight, weights[TABLE].half().float())
    appended = model.encoder.embed_image_positions.weight[1025:]
    assert appended.std().item() == pytest.approx(256**-0.5, rel=0.02)


FC = "decoder.layers.2.fc1.weight"


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (
            lambda s: s.update({"decoder.fc9": s.pop(FC)}),
            {},
            f"(?s)missing: {FC}.*unknown: decoder.fc9",
        ),
        (lambda s: s.update({FC: s[FC][:9]}), {}, rf"misshapen: {FC} is \(9, 256\)"),
        (lambda s: s.update({TABLE: s[TABLE] + 1}), {}, "decoder.embed_tokens.weight differs"),
        (lambda s: None, {"scale_resids": True}, "scale_resids=True"),
        (lambda s: None, {"disable_entangle": False}, "disable_entangle=False"),
        (lambda s: None, {"attn_scale_factor": 1.0}, "attn_scale_factor=1.0"),
    ],
)
def test_anything_else_stops_the_load_and_is_named(weights, tmp_path, change, flags, message):
    state = dict(weights)
    change(state)

    with pytest.raises(OfaxError, match=message):
        load(save_fairseq(tmp_path / "a.pt", state, **flags))


@pytest.mark.parametrize("how", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_a_files_extras_are_passed_over_and_none_of_their_code_runs(weights, tmp_path, how):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def save(**flags):
        task = {"_name": "vcr", "patch_image_size": 256}
        extras = {
            "trap": Trap(),
            "counts": collections.defaultdict(list, a=[np.arange(3), {1, 2}, pathlib.Path("a")]),
            "meter": collections.deque([np.float32(1)]),
        }
        config = OmegaConf.create({"task": task, "model": flags})
        args = argparse.Namespace(attn_scale_factor=np.int64(2))
        saved = {"args": args, "cfg": config, "model": weights, "extra_state": extras}
        torch.save(saved, tmp_path / "a.pt", **how)
        return tmp_path / "a.pt"

    assert_golden(load(save()), "greedy_two_bos_ids")  # So its task and resolution were read.
    with pytest.raises(OfaxError, match="scale_resids=True"):
        load(save(scale_resids=True))
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_program_is_refused(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(tmp_path / "a.pt")

    with pytest.raises(OfaxError, match="TorchScript program"):
        load(tmp_path / "a.pt")


def test_interpolated_positions_are_stretched_from_the_grid_that_was_learnt(weights, tmp_path):
    flags = {"interpolate_position": True, "orig_patch_image_size": 32}
    path = save_fairseq(tmp_path / "a.pt", weights, "caption", **flags)
    assert ofax("convert", path, "--resolution=64", "--out", tmp_path / "m") == 0
    encoder = load(tmp_path / "m").encoder

    found = encoder.patch_positions(torch.device("cpu"))

    corners = weights["encoder.embed_image_positions.weight"][[1, 2, 43, 44]]
    along = torch.tensor([[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]])  # Two cells over four.
    torch.testing.assert_close(found, encoder.image_pos_ln(torch.kron(along, along) @ corners))


@pytest.mark.parametrize("damage", ["another model's", "gone", "empty"])
def test_a_tokenizer_that_is_not_its_models_is_refused(weights, tmp_path, damage):
    published, ours = save_hub(tmp_path / "hub", weights, rename=True), tmp_path / "ours"
    assert ofax("convert", published, "--out", ours) == 0
    for folder in (ours,) if damage == "gone" else (published, ours):
        (folder / "tokenizer.json").unlink(missing_ok=True)
        if damage != "gone":
            other = BartTokenizer() if damage == "empty" else load("nano").processor.tokenizer
            other.save_pretrained(folder)

        with pytest.raises(OfaxError, match=r"no tokenizer.json|its model needs 50,265"):
            load(folder)


def test_each_of_the_papers_runs_is_a_valid_config_that_the_docs_list():
    paths, page = sorted(ROOT.glob("configs/*.toml")), (ROOT / "docs/reproducing.md").read_text()

    configs = [resolve({"data": "shards"}, path) for path in paths]

    assert {config.task for config in configs} == {"vqax", "esnlive", "vcr", "combined"}
    assert len({json.dumps(c.model_dump(mode="json")) for c in configs}) == len(paths)
    assert all(
        c.objective == "reward" or path.stem in page for c, path in zip(configs, paths, strict=True)
    )
