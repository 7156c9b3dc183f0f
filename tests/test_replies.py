"""One reply has one answer, whoever reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ofax
from datasets_wds.dataset import ShardDataset
from ofax.evaluation.reading import read_results
from ofax.records import Target
from ofax.replies import FORMATS
from ofax.replies.forgiving import find_answer, read_any
from sharding.manifest import read_manifest
from sharding.storage import Storage
from tests.chat_server import chat_server, completion, question_in
from tests.helpers import SAMPLES
from tests.sharding.conftest import drawn_photo

REPLIES = {
    "teal because it is cool": ("teal", "it is cool"),
    "**Teal**, because it is cool": ("Teal", "it is cool"),
    "navy. The ball is dark because it is night.": ("navy", "The ball is dark because it is night"),
    "It is a mix, so the answer is green": ("green", "It is a mix"),
    "It is pale, so the answer is: pink": ("pink", "It is pale"),
    "It is dark, so the answer is:\n\nblack": ("black", "It is dark"),
    "It looks pale because it is light. The answer is rose.": (
        "rose",
        "It looks pale because it is light",
    ),
    "It is dull.\nAnswer: grey": ("grey", "It is dull"),
    "The answer is beige because it is dusty": ("beige", "it is dusty"),
    "Answer: plum": ("plum", ""),
    "Answer: tan\nExplanation: it is sandy": ("tan", "it is sandy"),
    "Look twice because it is dim.\n</think>\n\nred because it glows": ("red", "it glows"),
    "<think>it shines</think><answer>gold</answer>": ("gold", "it shines"),
    "It is bright. The final answer is $\\boxed{lime}$.": ("lime", "It is bright"),
    "blue because the answer is in the sky": ("blue", "the answer is in the sky"),
    "It cracked because of heat, so the answer is bad": ("bad", "It cracked because of heat"),
    "He smiles because he won. The answer is happy": ("happy", "He smiles because he won"),
    "**Answer:** one\n**Explanation:** the answer is clear": ("one", "the answer is clear"),
    "Yes. The answer is obvious.": ("yes", "The answer is obvious"),
    "Answer: two because the answer is on the sign": ("two", "the answer is on the sign"),
    "Explanation: it rains.\nAnswer: wet": ("wet", "it rains"),
    "I think the answer is three": ("three", "I think"),
    "No, the weld is cracked.": ("no", "the weld is cracked"),
    "No, because it is cracked": ("no", "it is cracked"),
    "no entry because of the sign": ("no entry", "of the sign"),
    "Yahoo! Mail because of the logo": ("yahoo! mail", "of the logo"),
    "2**3 because it doubles": ("2**3", "it doubles"),
    "We add them to get \\boxed{5}": ("5", "We add them to get 5"),
    "A. The cell is on the left.": ("a", "The cell is on the left"),
    "The answer is B. The cell is on the right.": ("b", "The cell is on the right"),
    "Left - the cell lies over there.": ("left", "the cell lies over there"),
    "2\nTwo specks lie between them.": ("2", "Two specks lie between them"),
    "top, since it floats": ("top", "it floats"),
    '```json\n{"answer": 2.5, "reason": "it is wide"}\n```': ("2.5", "it is wide"),
    "A. Lincoln": ("a. lincoln", ""),
    "white": ("white", ""),
}


def stored(data):
    storage = Storage(data.folder)
    dataset = ShardDataset(storage, read_manifest(storage, "mine"), "train")
    return [dataset[place] for place in range(len(dataset))]


def test_one_reply_gets_one_answer_from_shard_score_and_a_hosted_model(tmp_path, monkeypatch):
    asked = {f"Which is {n}?": reply for n, reply in enumerate(REPLIES)}
    picture = drawn_photo(0)
    chats = [
        {
            "image": picture,
            "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": reply}],
        }
        for q, reply in asked.items()
    ]
    examples = stored(ofax.shard(task="mine", source=chats, out=tmp_path, split="train"))
    taught = {e.question: (e.best_answer, "".join(e.explanations)) for e in examples}
    table = [{"question": q, "answer": "?", "response": reply} for q, reply in asked.items()]
    scored = [row.said for row in read_results(table).rows]

    def reply(request):
        return completion(asked[question_in(request).splitlines()[0]])

    with chat_server(reply, monkeypatch):
        rows = [{"image": picture, "question": question} for question in asked]
        hosted = ofax.load("openai:m").ask_many(rows, task="mine")

    expected = [(answer.lower(), reason) for answer, reason in REPLIES.values()]
    for found in (
        [taught[question] for question in asked],
        [(said.answer, said.explanation) for said in scored],
        [(said.answer, said.explanation) for said in hosted],
    ):
        assert [(answer.lower(), reason.rstrip(".")) for answer, reason in found] == expected


def test_chats_that_give_their_reason_first_teach_the_answer(tmp_path):
    case = SAMPLES / "cases/reason-first-chats"

    data = ofax.shard(task="mine", source=case / "train.json", images=case / "images", out=tmp_path)

    assert {e.best_answer: e.explanations[0].lower().rstrip(".") for e in stored(data)} == {
        "teal": "it is between blue and green",
        "pink": "the ball looks pale because it is a light red",
        "navy": "the ball is a very dark blue",
    }


@pytest.mark.parametrize(
    ("case", "reason_first"), [("closing-think", False), ("answer-is-colon", True)]
)
def test_a_hosted_models_answer_is_found(monkeypatch, case, reason_first):
    folder = SAMPLES / "cases" / case
    replies = json.loads((folder / "server.json").read_text())

    def reply(request):
        (found,) = (each for each in replies if each["text"] in question_in(request))
        return completion(found["message"]["content"])

    with chat_server(reply, monkeypatch):
        model = ofax.load("openai:m", reason_first=reason_first)
        said = [
            model.ask(folder / f"images/{n}.png", f"What colour is ball {n}?", task="mine")
            for n in range(3)
        ]

    assert [each.answer for each in said] == ["teal", "pink", "navy"]


@pytest.mark.parametrize(
    ("before", "answer", "after"),
    [
        ("<think>" + "Maybe no. " * 99 + "</think>", "no", " because no " * 99),
        ("It is a cat. " * 99 + "So the answer is ", "a", "."),
        ("The light is red, so the answer is **", "dark red", "**."),
        ("", "Yes", ", Yes it is."),
        ("It is 5 and 5, so $\\boxed{", "5", "}$"),
    ],
)
def test_the_answer_is_told_from_the_same_words_elsewhere(before, answer, after):
    assert find_answer(before + answer + after) == (len(before), len(before + answer))


@pytest.mark.parametrize(
    "reply", ["STOP\nNo parking at any time", "eggs\nmilk\ntea", "[1, 2]", "7"]
)
def test_a_transcript_or_a_list_is_all_answer(reply):
    assert read_any(reply) == (reply, "")


WORDS = st.sampled_from(["red", "a", "dog", "runs", "-4", "3.5", "St. Paul", "über", "so", "is"])
ANSWERS = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)
REASONS = st.lists(WORDS, min_size=1, max_size=12).map(" ".join)


@given(ANSWERS, REASONS, st.sampled_from(list(FORMATS.values())))
def test_what_any_format_writes_is_read_back_by_it_and_by_the_forgiving_reader(answer, why, form):
    text = form.write(Target(answer, why))

    assert form.read(text) == (answer, why)
    assert read_any(text) == read_any(f"Hm, because no.</think>\n{text}") == (answer, why)


@given(st.lists(st.sampled_from([*" \n.:(*", "because", "answer is", "<think>", "</think>", "a"])))
def test_any_reply_is_read_without_inventing_words(parts):
    reply = "".join(parts)

    answer, reason = read_any(reply)

    assert (answer + reason).count("a") <= reply.count("a")
