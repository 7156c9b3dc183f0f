"""Boxes, in each form in which people have them, become the same corners in pixels."""

import io
import json
import math
from typing import get_args

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ofax
from datasets_wds.stream import stream
from ofax.errors import OfaxError
from ofax.jobs.splits import Selection
from ofax.readers.fields.evidence import BOX_FORMATS, BoxFormat, read_evidence

SIZE = (400, 200)
BOX = [100, 20, 180, 120]
ROW = {"image": "0.png", "question": "Which?", "answer": "a", "explanation": "the Red spot is big"}


def in_form(box, size, form):
    x1, y1, x2, y2 = box
    shares = [x / side for x, side in zip(box, size * 2, strict=True)]
    left, top, right, bottom = shares
    return {
        "corners": [x1, y1, x2, y2],
        "coco": [x1, y1, x2 - x1, y2 - y1],
        "yolo": [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top],
        "fractions": shares,
        "percent": [100 * x for x in shares],
        "thousandths": [1000 * x for x in shares],
    }[form]


@pytest.fixture
def sharded(tmp_path):
    for number in range(6):
        Image.new("RGB", SIZE, (40 * number, 0, 0)).save(tmp_path / f"{number}.png")

    def shard(source, **more):
        out = tmp_path / "shards"
        ofax.shard(task="mine", source=source, images=tmp_path, split="train", out=out, **more)
        (dataset,) = Selection(out).open().values()
        return [each.evidence for each in sorted(stream(dataset), key=lambda each: each.file)]

    return shard


@given(data=st.data(), form=st.sampled_from(get_args(BoxFormat)), written=st.booleans())
def test_a_box_in_any_form_gives_its_corners(data, form, written):
    size = data.draw(st.tuples(st.integers(8, 5000), st.integers(8, 5000)))
    spans = [st.lists(st.integers(2, side), min_size=2, max_size=2, unique=True) for side in size]
    (x1, x2), (y1, y2) = (sorted(data.draw(span)) for span in spans)
    cell = {"spot": in_form([x1, y1, x2, y2], size, form)}

    stated = read_evidence(json.dumps(cell) if written else cell, form)

    assert stated.in_pixels(size) == {"spot": [pytest.approx([x1, y1, x2, y2], abs=0.01)]}
    assert set(get_args(BoxFormat)) == set(BOX_FORMATS)


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["a", "bbox", "label", "x", "y", "w", "h"]), inner)
    ),
)


@given(cell=JSON, written=st.booleans())
def test_any_cell_gives_boxes_inside_the_picture_or_a_clear_error(cell, written):
    try:
        stated = read_evidence(json.dumps(cell) if written else cell, None)
        evidence = stated.in_pixels(SIZE) if stated else {}
    except OfaxError:
        return
    for x1, y1, x2, y2 in (box for own in evidence.values() for box in own):
        assert 0 <= x1 <= x2 <= 400 and 0 <= y1 <= y2 <= 200


@pytest.mark.parametrize(
    "cell",
    [
        {"red spot": [BOX]},
        str({"red spot": tuple(BOX)}),
        json.dumps({"red spot": BOX}).replace(" ", "\xa0"),
        {"red spot": {"xmin": "100", "ymin": "20", "xmax": "180", "ymax": "120"}},
        [{"label": "red spot", "x": 100, "y": 20, "width": 80, "height": 100}],
        [{"phrase": "red spot", "cx": 0.35, "cy": 0.35, "w": 0.2, "h": 0.5}],
        {"bbox": [BOX], "category": ["red spot"]},
    ],
)
def test_named_fields_need_no_flag(cell):
    assert read_evidence(cell, None).in_pixels(SIZE) == {"red spot": [BOX]}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_several_boxes_none_and_unknown_ones_stay_apart_in_any_table(sharded, tmp_path, suffix):
    cells = [{"red spot": [BOX, [200, 0, 400, 200]]}, {"big": [BOX]}, {}, None]
    table = pd.DataFrame(
        ROW | {"image": f"{n}.png", "evidence": cell} for n, cell in enumerate(cells)
    )
    path = tmp_path / f"rows{suffix}"
    if suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    elif suffix == ".parquet":
        table.to_parquet(path)
    else:
        table["evidence"] = [cell if cell is None else json.dumps(cell) for cell in cells]
        (table.to_csv if suffix == ".csv" else table.to_excel)(path, index=False)

    assert sharded(path) == cells


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"red spot": [100, 20, 80, 100]}, "cannot be corners.*box_format.*coco"),
        ({"red spot": [0.1, 0.2, 0.3, 0.5]}, "cannot be corners.*yolo"),
        ({"red spot": [100, 20, 180, 300]}, "outside its picture, which is 400 x 200"),
        ({"blue spot": BOX}, "lacks the phrase 'blue spot'"),
        ({"red spot": [1, 2, 3]}, "four numbers"),
        ("see the left half", "must give boxes"),
    ],
)
def test_a_bad_box_stops_the_command_and_names_its_row(sharded, tmp_path, evidence, message):
    rows = [ROW | {"evidence": {"red spot": BOX}}, ROW | {"image": "1.png", "evidence": evidence}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    with pytest.raises(OfaxError, match=rf"(?s)rows.jsonl, line 2.*{message}"):
        sharded(tmp_path / "rows.jsonl")
    assert not (tmp_path / "shards/mine").exists()


def test_boxes_in_percent_are_not_taken_for_pixels_and_nor_are_added_ones(sharded):
    rows = [
        ROW | {"image": f"{n}.png", "evidence": {"red spot": [25, 10, 45, 60]}} for n in range(6)
    ]
    with pytest.raises(OfaxError, match="may be in percent"):
        sharded(rows)

    assert sharded(rows[:5], box_format="percent") == [{"red spot": [BOX]}] * 5
    with pytest.raises(OfaxError, match="first boxes were percent"):
        sharded(rows[5:], add=True)


def test_a_box_is_in_the_pixels_of_a_photo_as_a_viewer_shows_it(sharded, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", SIZE).save(file := io.BytesIO(), "JPEG", exif=exif)
    (tmp_path / "turned.jpg").write_bytes(file.getvalue())
    row = ROW | {"image": "turned.jpg"}

    with pytest.raises(OfaxError, match="stored on its side"):
        sharded([row | {"evidence": {"red spot": [300, 0, 400, 50]}}])
    halves = row | {"evidence": {"red spot": [0, 0.5, 0.5, 1]}}
    assert sharded([halves], box_format="fractions") == [{"red spot": [[0, 200, 100, 400]]}]


def rectangle(rotation=0):
    return {"x": 25, "y": 10, "width": 20, "height": 50, "rotation": rotation}


@pytest.mark.parametrize("export", ["json", "json-min", "csv"])
def test_each_export_of_label_studio_gives_its_rectangles(sharded, tmp_path, export):
    sizes = {"original_width": 400, "original_height": 200}
    labels = {"rectanglelabels": ["red spot"]}
    drawn = [[rectangle()], [rectangle(30)], []]
    tasks, flat = [], []
    for n, own in enumerate(drawn):
        data = ROW | {"image": f"{n}.png"}
        results = [
            {"id": "r", "from_name": "label", "type": "rectanglelabels", "value": each | labels}
            | sizes
            for each in own
        ]
        tasks.append({"id": n, "data": data, "annotations": [{"id": n + 1, "result": results}]})
        cell = {"label": [each | labels | sizes for each in own]} if own else {}
        flat.append(data | {"id": n, "annotation_id": n + 1} | cell)
    unseen = {"image": "3.png", "question": "Which?"}
    tasks.append({"id": 3, "data": unseen, "annotations": []})
    flat.append(unseen | {"id": 3})
    path = tmp_path / ("export.csv" if export == "csv" else "export.json")
    if export == "csv":
        written = (
            row | {"label": json.dumps(row["label"])} if "label" in row else row for row in flat
        )
        pd.DataFrame(written).to_csv(path, index=False)
    else:
        path.write_text(json.dumps(tasks if export == "json" else flat))

    cos = math.sqrt(3) / 2  # It is 80 x 100 pixels, and turns clockwise about (100, 20).
    turned = pytest.approx([100 - 50, 20, 100 + 80 * cos, 20 + 40 + 100 * cos], abs=0.01)
    assert sharded(path) == [{"red spot": [BOX]}, {"red spot": [turned]}, {}]


def test_the_sheet_draws_each_box_where_it_is_and_keeps_markup_as_text(sharded, tmp_path, page):
    markup = "<img src=x onerror=document.title=1>"
    sharded([ROW | {"explanation": f"a {markup}", "evidence": {markup: BOX}}])

    page.goto((tmp_path / "shards/mine-boxes.html").as_uri())

    picture, box = (page.locator(each).bounding_box() for each in ("img", ".evidence"))
    scale = 400 / picture["width"]
    place = [box["x"] - picture["x"], box["y"] - picture["y"], box["width"], box["height"]]
    assert [scale * x for x in place] == pytest.approx([100, 20, 80, 100], abs=1)
    assert page.inner_text("mark") == markup
