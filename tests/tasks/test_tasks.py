import pytest

from datasets_wds.loader import StepLoader
from datasets_wds.sampler import TemperatureSampler
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.records import Example, Target
from ofax.replies.answer_first import AuthorsSplit
from ofax.tasks import COMBINED, get_task
from sharding.storage import Storage
from tests.helpers import SAMPLES


@pytest.mark.parametrize(
    ("task", "text", "answer", "explanation"),
    [
        ("vqax", "surfing because he rides a wave", "surfing", "he rides a wave"),
        ("vqax", "no because it is shut because it is late", "no", "it is shut because it is late"),
        ("vqax", "yes because a sub is a sandwich", "yes", "a sub is a sandwich"),
        ("vqax", "becauseway", "becauseway", ""),
        ("vqax", "", "", ""),
        ("esnlive", "maybe because who knows", "neutral", "who knows"),
        ("esnlive", "perhaps", "perhaps", ""),
        (
            "vcr",
            "answer2 because dog0 ( <bin_1> <bin_2> <bin_3> <bin_4> ) barks",
            "answer2",
            "dog0 barks",
        ),
        ("vcr", "answer2 because it is dog0 ( <bin_1> <bin_", "answer2", "it is dog0"),
        ("vcr", "answer2 because it is (a dog)", "answer2", "it is (a dog)"),
    ],
)
def test_an_output_splits_at_its_first_because(task, text, answer, explanation):
    said = get_task(task).parse("1", text)

    assert (said.answer, said.explanation, said.text) == (answer, explanation, text)


def test_the_authors_split_inside_a_word():
    assert get_task("vqax").parse("1", "becauseway", AuthorsSplit().read).explanation == "way"


def test_the_best_answer_is_taught_unless_they_take_turns():
    example = Example(
        "1", "vqax", "Is it?", answers={"no": 0.3, "yes": 1}, explanations=("It is...", "b")
    )
    task = get_task("vqax")

    assert task.target(example) == Target("yes", "It is", points=True)
    assert [task.target(example, turn=turn).answer for turn in range(3)] == ["yes", "no", "yes"]


@pytest.mark.parametrize("name", COMBINED)
def test_saying_the_target_earns_full_credit(name, shards):
    from datasets_wds.dataset import ShardDataset
    from sharding.manifest import read_manifest

    storage, task = Storage(shards), get_task(name)
    example = ShardDataset(storage, read_manifest(storage, name), "train")[1]
    target = task.target(example)

    said = task.parse(example.id, f"{target.answer} because {target.explanation}")

    assert example.answers[said.answer] == 1
    assert said.explanation.lower() == task.reference(example.explanations[0]).lower().rstrip(".")


@pytest.mark.parametrize(("rotates", "taught"), [(False, "aaaa"), (True, "abca")])
def test_all_explanations_teaches_them_in_turn_by_epoch(rotates, taught):
    processor = load_model(ModelOptions(model="nano")).processor
    picture = (SAMPLES / "cases/bool-choice/a.png").read_bytes()

    class OneRow(list):
        storage = Storage(".")

    rows = OneRow(
        [Example("1", "vqax", "Is it?", (picture,), answers={"no": 1}, explanations=tuple("abc"))]
    )
    sampler = TemperatureSampler({"vqax": 1}, 1, 0)
    loader = StepLoader(
        {"vqax": rows}, sampler, processor, range(1, 5), 1, 1, all_explanations=rotates
    )

    said = [processor.decode(step.batches[0].targets.tolist()) for step in loader.load()]

    assert said == [f"no because {letter}" for letter in taught]
