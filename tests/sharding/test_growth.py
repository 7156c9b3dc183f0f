"""A task's rows are never lost to a later command, and a table can grow."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ofax
from ofax.jobs.splits import Selection
from sharding.manifest import read_manifest
from sharding.storage import Storage
from tests import helpers
from tests.sharding.conftest import drawn_photo


def places(splits):
    return {e.columns["number"]: split for split, examples in splits.items() for e in examples}


def find(splits, number):
    (found,) = (e for rows in splits.values() for e in rows if e.columns["number"] == number)
    return found


def fingerprints(folder):
    splits = read_manifest(Storage(folder / "out"), "mine").splits
    return {name: split.fingerprint for name, split in splits.items()}


def test_rows_go_only_when_the_user_says_so(shard, row):
    rows = [row(n) for n in range(40)]
    before = places(shard(rows))
    train = [each for each in rows if before[each["number"]] == "train"]
    held_out = [each for each in rows if each not in train]

    for fewer in (
        rows[:8],
        train + held_out[1:],
        train[5:] + held_out,
        [each | {"split": "train"} for each in rows],
    ):
        with pytest.raises(ofax.OfaxError, match=r"(?s)holds 40 rows.*`add`.*`replace`"):
            shard(fewer)
        assert places(shard.stored()) == before

    corrected = [each | {"answer": "no"} for each in train[4:] + held_out]
    assert places(shard(corrected)).items() < before.items()
    assert places(shard(rows[:8], replace=True)).keys() == set(range(8))


def test_a_published_tasks_split_is_added_and_never_lost(scenes, shards, tmp_path, capsys):
    def sharded(name, *flags):
        source = scenes / "vqax" / f"{name}_x.json"
        return helpers.ofax("shard", "--task=vqax", "--source", source, "--out", tmp_path, *flags)

    assert (sharded("train"), sharded("test")) == (0, 1)
    assert "give --add" in capsys.readouterr().err

    assert (sharded("test", "--add"), sharded("val", "--add"), sharded("val", "--add")) == (0, 0, 0)
    whole, grown = (read_manifest(Storage(folder), "vqax") for folder in (shards, tmp_path))
    assert grown.fingerprint == whole.fingerprint


def test_a_weeks_rows_are_added_and_the_held_out_splits_stay_as_they_were(shard, row, tmp_path):
    before = places(shard([row(n, question_id=n) for n in range(200)]))
    old = fingerprints(tmp_path)
    trained = [number for number, split in before.items() if split == "train"]
    week = [row(n, question_id=n) for n in range(200, 230)]
    week += [row(n, question_id=n, answer="no", explanation="it is cut") for n in trained[:5]]
    week += [row(n, question_id=n) for n in trained[5:7]]

    splits = shard(week, add=True)

    assert places(splits) == before | dict.fromkeys(range(200, 230), "train")
    assert [fingerprints(tmp_path)[name] == old[name] for name in old] == [False, True, True]
    assert find(splits, trained[0]).explanations == ("it is cut",)
    told = "37 rows read, 30 added, 5 replaced an earlier row, 2 were there already, 0 dropped"
    assert told in shard.result.describe()


@pytest.mark.parametrize("stated", [{}, {"split": "train"}])
def test_a_copy_of_a_test_photo_never_goes_to_train(shard, row, stated):
    tested = [e.columns["number"] for e in shard([row(n) for n in range(200)])["test"]]

    splits = shard([row(n, 0.5, question="Rusty?", **stated) for n in tested], add=True)

    assert [len(examples) for examples in splits.values()] == [160, 20, 40]


def test_small_held_out_splits_grow(shard, row):
    shard([row(n) for n in range(20)])

    shard([row(n) for n in range(20, 60)], add=True)

    assert shard.result.examples["mine"] == {"train": 48, "val": 6, "test": 6}


def test_a_test_file_that_is_added_stays_a_test(shard, row):
    shard([row(n) for n in range(5)], split="train")

    splits = shard([row(0), row(1, question="Rusty?"), row(7)], split="test", add=True)

    assert [sorted(e.columns["number"] for e in rows) for rows in splits.values()] == [
        [1, 2, 3, 4],
        [0, 1, 7],
    ]
    assert shard.reading.shared_pictures == {"test": 1}


def test_a_new_answer_does_not_keep_the_old_ones_reason(shard, row):
    choices = {"choices": ["yes", "no"]}
    before = shard([row(n, **choices, site="north") for n in range(10)])
    week = [
        row(0, answer="No"),
        row(1, answer="no", explanation=""),
        row(2, answer="no", explanation="it is cut"),
        row(3, explanation="", site="south"),
    ]

    for _again in range(2):
        splits = shard(week, add=True)

        found = [find(splits, n) for n in range(4)]
        assert [(*e.answers, e.explanations) for e in found] == [
            ("no", ()),
            ("no", ()),
            ("no", ("it is cut",)),
            ("yes", ("it is whole",)),
        ]
        assert {e.choices for e in found} == {("yes", "no")} and places(splits) == places(before)
        assert [e.id for e in found] == [find(before, n).id for n in range(4)]
        assert [e.columns["site"] for e in found] == ["north", "north", "north", "south"]
        assert found[0].columns["outdated_explanation"] == ["it is whole"]


def test_what_predict_wrote_is_added_only_where_a_person_gave_an_answer(shard, row):
    shard([row(n) for n in range(10)])
    said = {"predicted_answer": "yes", "predicted_explanation": "it is whole", "confidence": 0.6}
    unchecked = [row(n, **said, answer="", explanation="") for n in (0, 10, 11)]

    splits = shard([*unchecked, row(12, **said), row(13, **said, answer="no")], add=True)

    assert places(splits).keys() == {*range(10), 12, 13} and find(splits, 0).answers == {"yes": 1}
    assert list(shard.result.dropped["mine"].values()) == [3]
    assert (find(splits, 12).explanations, find(splits, 13).explanations) == (("it is whole",), ())


def test_a_known_id_replaces_its_row_unless_the_ids_start_again(shard, row):
    before = places(shard([row(n, id=n) for n in range(20)]))

    splits = shard([row(0, id=0, question="Rusty?", explanation=""), row(30, id=1)], add=True)
    assert (find(splits, 0).question, find(splits, 0).explanations) == ("Rusty?", ())
    assert places(splits)[30] == before[1] and len(places(splits)) == 20

    new_pictures = [row(100 + n, id=n) for n in (2, 3)]
    new_questions = [row(n, id=n, question="Which colour?") for n in range(2, 20)]
    for week in (new_pictures + [row(n, id=n) for n in range(4, 20)], new_questions):
        with pytest.raises(ofax.OfaxError, match="ids seem to start again"):
            shard(week, add=True)
    with pytest.raises(ofax.OfaxError, match="would go"):
        shard([row(0, id=0, question="Rusty?"), row(30, id=1), *new_questions])
    shard(new_pictures + new_questions[2:], add=True, ignore_column="id")
    assert shard.reading.growth.added == 18


def test_a_question_id_that_starts_again_can_be_ignored(shard, row):
    shard([row(n, question_id=n) for n in range(5)])

    shard([row(n + 10, question_id=n) for n in range(5)], add=True, ignore_column="question_id")

    assert shard.reading.growth.added == 5


def test_the_first_table_does_not_undo_what_was_added(shard, row):
    rows = [row(n) for n in range(40)]
    for week in ([row(0, answer="no")], [row(50, split="train")]):
        shard(rows, replace=True)
        shard(week, add=True)

        with pytest.raises(ofax.OfaxError, match="1 that `add` brought"):
            shard(rows)


def test_an_addition_keeps_to_the_columns_that_were_chosen(shard, row):
    def week(numbers):
        return [row(n, explanation=None, why="so", context="the answer") for n in numbers]

    shard(week(range(5)), column={"explanation": "why"}, ignore_column="context")

    for numbers in (range(5, 7), range(7, 9)):
        found = [e for rows in shard(week(numbers), add=True).values() for e in rows]
        assert {(e.explanations, e.context) for e in found} == {(("so",), "")}


def test_rows_of_the_release_that_hid_a_context_and_said_yes_are_corrected(shard, row, tmp_path):
    shard([row(0, context="Line 4"), row(1, answer="no")], ignore_column="context")
    (tmp_path / "out/mine/columns.json").unlink()

    (found,) = shard([row(0, context="Line 4", answer=False)], add=True).values()

    assert [(e.context, e.best_answer) for e in found] == [("", "no")] * 2


def test_one_row_replaces_one_of_those_that_agree_with_it(shard, row):
    shard([row(0, explanation=text, who="Ann") for text in "abc"])

    (found,) = shard(
        [row(0, explanation="b", who="Ann"), row(0, explanation="d", who="")], add=True
    ).values()

    assert len(found) == 3 and {("b",), ("d",)} < {e.explanations for e in found}
    assert {e.columns["who"] for e in found} == {"Ann"}


def test_a_correction_is_found_whatever_its_question_s_capitals(shard, row):
    shard([row(0)])

    (found,) = shard([row(0, question="sound", answer="no")], add=True).values()

    assert [e.best_answer for e in found] == ["no"]


def test_a_files_name_alone_moves_no_corrections_to_test(shard, row, tmp_path):
    (tmp_path / "0.jpg").write_bytes(row(0)["image"])
    (tmp_path / "after_test.csv").write_text("image,question,answer\n0.jpg,Sound?,no")
    shard([row(0), row(1)])

    with pytest.raises(ofax.OfaxError, match="name would move them"):
        shard(tmp_path / "after_test.csv", add=True)
    assert len(shard(tmp_path / "after_test.csv", add=True, split="test")["test"]) == 1
    assert "1 row(s) changed their split" in shard.result.describe()


def test_splits_that_leak_are_drawn_anew_once_they_may_go(shard, row):
    rows = [row(n, scale, question=f"{scale}?") for n in range(40) for scale in (1, 0.5)]
    shard(
        [
            each | {"split": "test" if place % 10 == 0 else "train"}
            for place, each in enumerate(rows)
        ]
    )

    with pytest.raises(ofax.OfaxError, match="would go"):
        shard(rows)
    assert [len(examples) for examples in shard(rows, replace=True).values()] == [64, 8, 8]
    assert not shard.reading.shared_pictures


def test_damaged_shards_are_not_written_over_unasked(shard, row, tmp_path):
    rows = [row(n) for n in range(10)]
    shard(rows)
    (tmp_path / "out/mine/val-000000.tar").write_bytes(b"")

    for how in ({}, {"add": True}):
        with pytest.raises(ofax.OfaxError, match="cannot be read"):
            shard(rows, **how)
    assert len(places(shard(rows, replace=True))) == 10


def test_shards_that_a_crash_left_between_two_renames_come_back(shard, row, tmp_path):
    shard([row(n) for n in range(10)])
    (tmp_path / "out/mine").rename(tmp_path / "out/.mine.old")

    assert len(places(shard([row(10)], add=True))) == 11


def test_shards_of_an_earlier_release_grow_and_keep_every_row(shard, row, tmp_path):
    shutil.copytree(helpers.ROOT / "tests/stored/2/shards", tmp_path / "out")
    before = shard.stored()["train"]

    after = shard([row(0, split="train")], add=True)["train"]

    assert len(after) == 4 and all(example in after for example in before)


def test_labelling_does_not_write_over_other_rows(shard, row, tmp_path):
    shard([row(n) for n in range(5)])
    other = ofax.shard(task="mine", source=[row(9, explanation="")], out=tmp_path / "other")

    with pytest.raises(ofax.OfaxError, match="holds other rows"):
        ofax.label(model="nano", data=other, task="mine", out=tmp_path / "out")


def test_rows_that_ask_the_same_and_disagree_need_a_decision(shard, row):
    rows = [row(0, id="a"), row(1, id="b"), row(0, id="a", answer="no")]

    with pytest.raises(ofax.OfaxError, match=r'(?s)row 1 \(yes\) and .*row 3 \(no\).*="latest"'):
        shard(rows)

    latest = find(shard(rows, conflicts="latest"), 0)
    assert (latest.id, latest.answers, latest.explanations) == ("a", {"no": 1}, ())
    with pytest.raises(ofax.OfaxError, match="the id a already belongs"):
        shard(rows, conflicts="both")
    rows[2]["id"] = "c"
    assert len(shard(rows, conflicts="both")["train"]) == 3 and shard.reading.conflicts == 2


def test_the_latest_answer_may_be_an_earlier_one_and_never_comes_from_train(shard, row):
    back_again = [row(0), row(0, answer="no"), row(0)]
    across = [row(1, split="test"), row(1, answer="no", split="train")]

    assert find(shard(back_again, conflicts="latest"), 0).best_answer == "yes"
    assert shard(across, conflicts="latest", replace=True)["test"][0].best_answer == "yes"


def test_a_picture_with_very_many_rows_is_read_in_small_records(shard, row, tmp_path):
    first = row(0)
    rows = [first | {"question": f"Number {n}?", "id": f"{n:04}"} for n in range(3000)]
    assert [e.question for e in shard(rows)["train"]] == [each["question"] for each in rows]

    (dataset,) = Selection(tmp_path / "out").open().values()

    assert dataset.records["examples"].max() < 200 and dataset.split.images == 1
    assert [dataset[n].id for n in (0, 1500, 2999)] == ["0000", "1500", "2999"]
    assert json.loads((tmp_path / "out/mine/manifest.json").read_text())["format_version"] == 1


WEEKS = st.lists(
    st.dictionaries(
        st.tuples(st.integers(0, 11), st.sampled_from([1, 0.5]), st.sampled_from("AB")),
        st.sampled_from(["yes", "no"]),
        min_size=1,
        max_size=12,
    ),
    min_size=2,
    max_size=4,
)


@settings(max_examples=15)
@given(WEEKS)
def test_any_weeks_leave_each_latest_answer_and_each_photo_in_one_split(tmp_path_factory, weeks):
    out = tmp_path_factory.mktemp("weeks")
    expected = {}
    homes = {}
    for week in weeks:
        rows = [
            {"image": drawn_photo(n, scale), "question": q, "answer": answer, "n": n, "s": scale}
            for (n, scale, q), answer in week.items()
        ]
        rows += [
            {**rows[0], "image": drawn_photo(50), "answer": "yes", "question": "C", "n": 50, "s": 1}
        ]
        expected |= week | {(50, 1, "C"): "yes"}

        data = ofax.shard(task="mine", source=rows, out=out, add=True)

        found = []
        for (_, split), dataset in Selection(data).open().items():
            for e in map(dataset.__getitem__, range(len(dataset))):
                found.append(((e.columns["n"], e.columns["s"], e.question), e.best_answer))
                assert homes.setdefault(e.columns["n"], split) == split
        assert sorted(found) == sorted(expected.items())
