"""What earlier releases stored still opens. Never regenerate tests/stored; add a folder to it.

The samples are made up: drawn scenes, a model of width 4, and one scripted rating.
"""

import json
import shutil

import pytest
from PIL import ImageColor

from datasets_wds.stream import stream
from ofax.common.images import decode_image
from ofax.jobs.review import open_review
from ofax.jobs.settings import Correcting
from ofax.jobs.splits import Selection
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.study.database import Study
from tests.helpers import ROOT, losses, ofax, run


@pytest.fixture
def stored(runs, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", runs, dirs_exist_ok=True))
    return runs


def test_shards_a_model_folder_and_a_checkpoint_of_version_1_train_on(stored):
    assert ofax("inspect", "shards", "--verify") == 0

    assert ofax("train", "--config", "run/config.json", "--stop-after", 4) == 0

    assert losses(stored / "run") == pytest.approx([7.14232, 7.12978, 7.12743, 7.12581], abs=5e-5)


def test_predictions_and_a_study_of_version_1_score(stored, capsys):
    assert ofax("score", "predictions.jsonl", "--json", "--metrics") == 0
    assert json.loads(capsys.readouterr().out)["tasks"]["vcr"]["accuracy"] == 100

    assert ofax("study", "score", "study.sqlite", "--json", "--metrics") == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[side]["rating"] for side in ("model", "reference")] == pytest.approx(
        [100, 200 / 3]
    )


def test_a_study_of_version_1_goes_on_and_one_of_version_2_scores(stored, capsys):
    study = Study(stored / "study.sqlite")
    assert study.next_for(study.join("new")) and study.progress(study.join("new")).rated == 0
    assert len(study.ratings()) == 1

    assert ofax("study", "score", ROOT / "tests/stored/2/study.sqlite", "--json", "--metrics") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["names"]["model"], found["by_rater"][0]["participant"]) == ("nano", "scripted")


@pytest.mark.parametrize("release", ["1", pytest.param("2", marks=pytest.mark.long)])
@pytest.mark.parametrize("code", ["the installed", pytest.param("its own", marks=pytest.mark.slow)])
def test_a_version_that_an_earlier_release_registered_answers(tmp_path, code, release):
    shutil.unpack_archive(ROOT / f"tests/stored/{release}/registered.zip", tmp_path)
    script = (
        f"import mlflow, sys{', ofax' * (code == 'the installed')}\n"
        "model = mlflow.pyfunc.load_model('.')\n"
        "answers = model.predict(model.input_example).answer\n"
        "print('/code/' in sys.modules['ofax'].__file__, answers[0])"
    )

    done = run("python", "-c", script, cwd=tmp_path)

    answer = {"1": "<bin_344>" * 9, "2": "<bin_145>" + "<bin_792>" * 8}[release]
    assert done.stdout.startswith(f"{code == 'its own'} {answer}"), done.stderr


def test_shards_of_version_3_keep_their_instruction_and_their_shared_picture():
    data = ROOT / "tests/stored/3/shards"
    assert ofax("inspect", data, "--verify") == 0

    found = [e for dataset in Selection(data).open().values() for e in stream(dataset)]

    assert [(e.instruction, e.picture_in_train) for e in found] == [
        ("Be brief.", False),
        ("", True),
    ]


def test_shards_of_version_2_keep_their_pictures_in_order_and_their_context():
    data = ROOT / "tests/stored/2/shards"
    assert ofax("inspect", data, "--verify") == 0

    (dataset,) = Selection(data).open().values()

    found = {e.id: (len(e.pictures), e.context[:6]) for e in stream(dataset)}
    assert found == {"second0": (2, ""), "context0": (1, "box 0 "), "none0": (0, "box 0 ")}
    pair = next(e for e in stream(dataset) if len(e.pictures) > 1)
    assert decode_image(pair.pictures[1]).getpixel((16, 16)) == ImageColor.getrgb(*pair.answers)


def test_shards_of_version_4_keep_their_boxes_and_a_model_of_version_4_its_form():
    data = ROOT / "tests/stored/4/shards"
    assert ofax("inspect", data, "--verify") == 0

    (dataset,) = Selection(data).open().values()
    model = load_model(ModelOptions(model=str(ROOT / "tests/stored/4/model")))

    found = {e.id: e.evidence for e in stream(dataset)}
    assert found == {"0": {"spot": [[8, 4, 16, 12]]}, "1": {}, "2": None}
    assert (model.traits.box_form, model.traits.pointing_tasks) == ("ofa", ("mine",))


def test_a_list_of_doubts_and_its_corrections_of_version_1_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/4", tmp_path, dirs_exist_ok=True))

    with open_review(tmp_path / "audit", Correcting()) as (desk, out):
        views = list(map(desk.show, desk.waiting()))
    assert ofax("shard", "--task", "mine", "--source", out, "--out", "shards", "--add") == 0

    assert sorted(view["name"] for view in views) == ["0 0.png", "1 1.png"]
    assert all(view["model"]["guess"] for view in views)
    (dataset,) = Selection("shards").open().values()
    found = {e.id: (e.best_answer, e.explanations, e.evidence) for e in stream(dataset)}
    assert len(found) == 3
    assert found["2"] == ("no", ("the spot is dark",), {"spot": [[2, 2, 10, 8]]})
