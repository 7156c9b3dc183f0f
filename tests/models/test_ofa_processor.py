"""Text, boxes and pixels reach OFA as the authors' code would bring them, or as we document."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ofax.models.boxes import scaled_boxes
from ofax.models.ofa.config import BOS, EOS, SIZES, authors_conventions
from ofax.models.ofa.processor import OfaProcessor, spell_boxes
from ofax.models.ofa.tokenizer import new_tokenizer
from ofax.readers import read_task
from ofax.readers.assets import Assets
from ofax.records import Example
from ofax.tasks import get_task

FIRST_BIN = 58_457


@pytest.fixture(scope="module")
def tokenizer():
    return new_tokenizer(SIZES["base"].vocabulary)


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def encode(processor, example, **options):
    task = get_task(example.task)
    image = processor.prepare_image(png(Image.new("RGB", (200, 100))))
    return processor.encode(task.prompt(example, task.target(example, **options)), image)


def as_raw_files(row, folder):
    """One reference row in its dataset's own layout, so that it passes through the real reader."""
    raw = row["raw"]
    if row["task"] == "vqax":
        (folder / "val_x.json").write_text(json.dumps([{"question_id": 1, "img_id": "a", **raw}]))
    elif row["task"] == "esnlive":
        cells = ["1", "a.jpg", raw["hypothesis"], raw["gold_label"], raw["explanation"]]
        quoted = ",".join('"' + cell.replace('"', '""') + '"' for cell in cells)
        header = "pairID,Flickr30kID,hypothesis,gold_label,explanation"
        (folder / "esnlive_dev.csv").write_text(f"{header}\n{quoted}\n")
    else:
        names = {"annot_id": "1", "img_fn": "a.jpg", "metadata_fn": "a.json", "rationale_label": 0}
        (folder / "a.json").write_text(json.dumps(raw))
        (folder / "val.jsonl").write_text(
            json.dumps({**raw, **names, "rationale_choices": [raw["rationale"]] * 4})
        )


def test_token_ids_equal_the_authors_under_their_conventions(sample, tokenizer, tmp_path):
    rows = json.loads((sample / "reference/prompts.json").read_text())["rows"]
    assert len(rows) == 47
    for row in rows:
        folder = tmp_path / f"{row['task']}{row['id']}"
        folder.mkdir()
        as_raw_files(row, folder)
        (read,) = read_task(row["task"], [folder], Assets([folder]))
        for run, expected in (("combined", row), (row["task"], {**row, **row["single_task"]})):
            config = SIZES["large"].replace(conventions=authors_conventions(run, "large"))
            processor = OfaProcessor(config, tokenizer)

            encoded = encode(processor, read.example)

            assert encoded.source == expected["source_ids"], (row["id"], run)
            assert encoded.target == expected["target_ids"], (row["id"], run)
            assert processor.collate([encoded])["decoder_input"].tolist() == [
                expected["decoder_input_ids"]
            ]


def test_every_real_vcr_row_is_rendered_as_the_authors_did(sample):
    expected = json.loads((sample / "data/expected/vcr_rendered.json").read_text())
    source, task, rendered = sample / "data/evil-mini/vcr", get_task("vcr"), {}

    for row in read_task("vcr", [source], Assets([source])):
        example = row.example
        rendered[example.id] = {
            "text": spell_boxes(task.text(example), scaled_boxes(example, (0, 0), 999)),
            "answer": task.target(example).answer,
            "explanation_without_boxes": task.reference(example.explanations[0]),
        }

    assert rendered == expected


VCR = Example(
    "1",
    "vcr",
    "Is Teddy-bear0 by bear0 ?",
    choices=("a .", "b .", "c .", "d ."),
    boxes={"Teddy-bear0": (0, 0, 100, 50), "bear0": (50, 25, 200, 100)},
    answers={"answer1": 1.0},
    explanations=("bear0 ' s near .",),
)


def test_boxes_become_location_tokens_after_their_names(tokenizer):
    processor = OfaProcessor(SIZES["base"], tokenizer)

    encoded = encode(processor, VCR)

    bins = [token - FIRST_BIN for token in encoded.source if token >= FIRST_BIN]
    assert bins == [0, 0, 500, 500, 250, 250, 999, 999]
    assert (encoded.source[0], encoded.source[-1]) == (BOS, EOS)
    said = processor.decode(encoded.target)
    assert said == "answer1 because bear0 (<bin_250><bin_250><bin_999><bin_999> )'s near"
    assert get_task("vcr").parse("1", said).explanation == "bear0's near"


def test_without_explanations_the_target_is_the_answer(tokenizer):
    processor = OfaProcessor(SIZES["base"], tokenizer)

    assert processor.decode(encode(processor, VCR, explain=False).target) == "answer1"


def test_typed_special_tokens_stay_text(tokenizer):
    example = Example("1", "vqax", "is <s> </s> <pad> <mask> <bin_5> text?")

    source = encode(OfaProcessor(SIZES["base"], tokenizer), example).source

    assert all(3 < token < 50_261 for token in source[1:-1])


def test_text_is_cut_only_at_the_models_last_position(tokenizer):
    example = Example("1", "vqax", "why " * 2000, answers={"no": 1}, explanations=("so " * 900,))

    encoded = encode(OfaProcessor(SIZES["base"], tokenizer), example)

    assert (len(encoded.source), len(encoded.target)) == (1024, 904)


def test_pixels_are_a_bicubic_square(tokenizer):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), dtype=np.uint8))
    processor = OfaProcessor(SIZES["base"].replace(resolution=32), tokenizer)

    pixels = processor.prepare_image(png(image)).pixels["pixels"]

    assert np.array_equal(pixels, np.asarray(image.resize((32, 32), Image.Resampling.BICUBIC)))


@pytest.fixture(scope="module")
def nano():
    return OfaProcessor(SIZES["nano"], new_tokenizer(4096))


@given(text=st.text(st.characters(codec="utf-8"), min_size=1, max_size=40))
def test_nanos_small_vocabulary_still_encodes_any_text(nano, text):
    target = encode(nano, Example("1", "vqax", "why", answers={text: 1})).target

    assert len(nano.tokenizer) == 4096 - 1000
    assert nano.decode(target) == text.strip()
