"""How each family is taught its boxes, and how they are read back."""

import dataclasses
import functools
import io
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ofax
from ofax.models.confidence import parse_ids
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.records import Example
from ofax.replies import FORMATS
from ofax.replies.boxes import BOX_FORMS, PLAIN, REFERENCES, THOUSANDTHS
from ofax.replies.pointing import take_boxes
from ofax.tasks import get_task
from tests.chat_server import chat_server, completion, question_in
from tests.models.tiny_vlm import FAMILIES, save_tiny_vlm
from trainer.objectives.likelihood import ranked_probability

TASK = get_task("mine")
LIMITS = {
    "nano": [{"resolution": 64}, {"resolution": 96}, {"resolution": 640}],
    "smolvlm": [{}, {"image_tiles": 2}],
    "internvl": [{}, {"image_tiles": 2}],
    "qwen2.5": [{}, {"max_pixels": 4000}],
    "qwen3": [{}, {"max_pixels": 4000}],
}


def photo(size, orientation=1):
    """`size` is that which a viewer shows."""
    exif = Image.Exif()
    exif[274] = orientation
    stored = size[::-1] if orientation > 4 else size
    Image.new("RGB", stored).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def row(evidence, pictures=None):
    return Example(
        "1",
        "mine",
        "Which?",
        pictures or (photo((200, 100)),),
        answers={"red": 1},
        explanations=("2 rings lie by the square",),
        evidence=evidence,
    )


@pytest.fixture(scope="module")
def opened(once):
    @functools.cache
    def load(family, **options):
        name = family
        if family != "nano":
            name = str(once(f"pointing-{family}", lambda folder: save_tiny_vlm(folder, family)))
        model = load_model(ModelOptions(model=name, **options))
        model.revise(pointing_tasks=("mine",))
        return model

    return load


def taught(model, example):
    prompt = TASK.prompt(example, TASK.target(example))
    (batch,) = model.processor.batches([prompt], 1)
    return prompt, batch


@pytest.mark.parametrize("family", ["nano", *FAMILIES])
@settings(max_examples=20)
@given(data=st.data())
def test_a_box_comes_back_within_its_forms_rounding(opened, family, data):
    model = opened(family, **data.draw(st.sampled_from(LIMITS.get(family, [{}]))))
    model.revise(reply_format=data.draw(st.sampled_from(list(FORMATS.values()))))
    sizes = st.tuples(st.integers(30, 900), st.integers(30, 900))
    size = data.draw(sizes)
    others = data.draw(st.lists(sizes, max_size=2))
    pictures = (photo(size, data.draw(st.integers(1, 8))), *map(photo, others))

    def box():
        spans = (st.lists(st.integers(0, s), min_size=2, max_size=2, unique=True) for s in size)
        (x1, x2), (y1, y2) = (sorted(data.draw(span)) for span in spans)
        return [x1, y1, x2, y2]

    evidence = {"2 rings": [box(), box()], "square": [box()]}
    prompt, batch = taught(model, row(evidence, pictures))
    said = parse_ids(model, prompt, batch.targets.tolist())

    assert (said.answer, said.explanation) == ("red", "2 rings lie by the square")
    assert said.broken_boxes is None and said.evidence.keys() == evidence.keys()
    scale = model.processor.box_scale(size, len(pictures))
    steps = [side / top for side, top in zip(size, scale, strict=True)] * 2
    for phrase, own in evidence.items():
        for true, back in zip(own, said.evidence[phrase], strict=True):
            assert all(
                abs(a - b) <= 1.5 * s + 0.1 for a, b, s in zip(true, back, steps, strict=True)
            )
    assert batch.encoded[0].source == taught(model, row(None, pictures))[1].encoded[0].source


@pytest.mark.parametrize(
    ("family", "options", "written"),
    [
        ("smolvlm", {}, "square [10 20 50 79]"),
        ("qwen3", {}, '[{"bbox_2d": [100, 200, 505, 800], "label": "square"}]'),
        ("gemma4", {}, '[{"box_2d": [200, 100, 800, 505], "label": "square"}]'),
        ("internvl", {}, "<ref>square</ref><box>[[100, 200, 505, 800]]</box>"),
        ("nano", {"resolution": 256}, "square<bin_50><bin_100><bin_252><bin_400>"),
        ("nano", {"resolution": 640}, "square<bin_100><bin_200><bin_504><bin_799>"),
    ],
)
def test_each_family_is_taught_its_own_form(opened, family, options, written):
    model = opened(family, **options)
    model.revise(reply_format=FORMATS["answer-first"])

    _, batch = taught(model, row({"square": [[20, 20, 101, 80]]}))

    assert model.processor.decode(batch.targets.tolist()).endswith(f"square; boxes: {written}")
    ranked = list(model.processor.coordinate_tokens)
    coordinates = [ranked.index(token) for token in batch.targets[batch.strides > 0].tolist()]
    edges = float((torch.tensor(coordinates) * batch.strides[batch.strides > 0]).sum())
    assert edges == pytest.approx(0.1 + 0.2 + 0.505 + 0.8, abs=0.01)


def test_qwen_2_5_counts_the_pixels_that_its_processor_makes(opened):
    for options in LIMITS["qwen2.5"]:
        model = opened("qwen2.5", **options)
        _, batch = taught(model, row({"square": [[0, 0, 333, 170]]}, (photo((333, 170), 6),)))

        _, down, across = batch.encoded[0].picture.layout["image_grid_thw"][0].tolist()
        patch = model.processor.processor.image_processor.patch_size
        whole = f"[0, 0, {across * patch}, {down * patch}]"
        assert whole in model.processor.decode(batch.targets.tolist())


@pytest.mark.parametrize("family", ["nano", "smolvlm"])
@pytest.mark.parametrize("order", FORMATS.values())
def test_unknown_boxes_teach_neither_none_nor_an_end(opened, family, order):
    model = opened(family)
    model.revise(reply_format=order)
    _, nothing = taught(model, row({}))
    _, unknown = taught(model, row(None))

    assert nothing.weights is None and "; boxes: none" in model.processor.decode(nothing.targets)
    ids, learnt = unknown.targets.tolist(), (unknown.weights > 0).tolist()
    start = learnt.index(False)
    stop = start + learnt.count(False)
    assert model.processor.decode(ids[:start]).endswith("square; boxes:")
    assert model.processor.decode(ids[start : stop - 1]) == "..." and all(learnt[stop:])
    assert order.answer_leads or model.processor.decode(ids[stop:]).endswith("answer is red")


@pytest.mark.parametrize("family", ["nano", "smolvlm"])
@pytest.mark.parametrize("order", FORMATS.values())
def test_a_moved_copy_teaches_its_boxes_and_no_word_of_its_answer_or_reason(opened, family, order):
    model = opened(family)
    model.revise(reply_format=order)
    example = row({"square": [[10, 10, 30, 30]]})
    task = get_task(example.task)
    target = dataclasses.replace(task.target(example), words_weight=0, answer_weight=8)

    (batch,) = model.processor.batches([task.prompt(example, target)], 1)

    learnt = model.processor.decode(batch.targets[batch.weights > 0].tolist())
    assert set(batch.weights.tolist()) == {0, 1}
    assert learnt.startswith("square") and not re.search("red|because|boxes", learnt)
    assert batch.weights[batch.strides > 0].all()


def test_a_far_miss_costs_more_than_a_near_one():
    ranked = torch.tensor([7, 3, 5, 1])
    sure = 50 * torch.eye(8)[[7, 3, 5, 1]]

    assert ranked_probability(sure, torch.tensor([7] * 4), ranked).tolist() == pytest.approx(
        [0, 1, 2, 3]
    )
    even = ranked_probability(torch.zeros(1, 8), torch.tensor([3]), ranked)
    assert even.item() == pytest.approx(0.25**2 + 0.5**2 + 0.25**2)


@pytest.mark.parametrize(
    ("form", "reply", "boxes", "broken"),
    [
        (PLAIN, "; boxes: ring [10 10 20 20] [50 50 40 60] [10 10", 1, 2),
        (PLAIN, "; boxes: ring [10 10 200 300]", 0, 1),
        (PLAIN, "; boxes: ring lies in; boxes: ring lies", 0, 1),
        (PLAIN, "; boxes: none", 0, 0),
        (THOUSANDTHS, "; boxes: ```json\n[]\n```", 0, 0),
        (THOUSANDTHS, '\n```json\n[{"bbox_2d": [1, 2, 30, 40], "label": "ring"}]\n```', 1, 0),
        (THOUSANDTHS, '; boxes: [{"bbox_2d": [1, 2, 30], "label": "ring"}, {"bbox_2d": [1', 0, 2),
        (REFERENCES, "; boxes: <ref>ring</ref><box>[[1, 2, 30, 40], [5, 6", 1, 1),
    ],
)
def test_a_broken_box_is_counted_and_costs_nothing_else(form, reply, boxes, broken):
    pointed = take_boxes(f"red because of the ring{reply}", form)

    evidence, lost = pointed.in_pixels((form.top, form.top), (100, 100))

    assert pointed.text == "red because of the ring"
    assert (len(evidence.get("ring", ())), lost) == (boxes, broken)


PIECES = ["; boxes:", "[", "]", "{", "}", '"', '"bbox_2d":', '"label":', "<ref>", "</ref>", "<box>"]
PIECES += ["<bin_7>", "<bin_70>", "10 ", "40, ", "-", ".", "\\", "\n", "ring ", "[1, 2, 30, 40]"]


@settings(max_examples=300)
@given(st.sampled_from(list(BOX_FORMS.values())), st.lists(st.sampled_from(PIECES)))
def test_whatever_follows_a_reason_its_answer_stays_and_its_boxes_are_whole(form, pieces):
    pointed = take_boxes("red because it is so " + "".join(pieces), form)

    evidence, _ = pointed.in_pixels((100, 100), (640, 480))

    assert pointed.text.startswith("red because it is so")
    for x1, y1, x2, y2 in (box for own in evidence.values() for box in own):
        assert 0 <= x1 <= x2 <= 640 and 0 <= y1 <= y2 <= 480


@pytest.mark.parametrize(
    ("name", "key", "box"),
    [("large", "bbox_2d", [100, 500, 300, 1000]), ("gemini-3", "box_2d", [500, 100, 1000, 300])],
)
def test_a_hosted_models_box_is_in_the_pixels_of_a_photo_that_was_sent_smaller(
    monkeypatch, name, key, box
):
    reply = f"red because of the ring; boxes: {json.dumps([{key: box, 'label': 'ring'}])}"
    with chat_server(lambda _: completion(reply), monkeypatch) as requests:
        model = ofax.load(f"openai:{name}", point=True, max_pixels=10_000)
        said = model.ask(photo((600, 800), 6), "Which?")

    assert key in question_in(requests[0])
    assert dataclasses.astuple(said)[1:4] == ("red", "of the ring", "red because of the ring")
    assert said.evidence == {"ring": [[60, 400, 180, 800]]}
