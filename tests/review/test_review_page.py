"""The page in a real browser, and the tutorial's turn of the loop."""

import re
import shlex
import shutil
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

import ofax as library
from benchmarks.no_flags import tutorials_rows
from ofax.tracking.store import connect
from tests.helpers import MARKUP, ROOT, free_port, lines, listening, ofax, started, wait_until
from tests.review.conftest import BOX, SAID


@contextmanager
def served(arguments, folder, port, **variables):
    command = ("ofax", "review", *arguments, "--port", port)
    with started(*command, log=folder / "log", cwd=folder, **variables) as server:
        wait_until(lambda: listening(port) or server.poll() is not None)
        yield f"http://127.0.0.1:{port}/"


def at(page, name):
    page.wait_for_selector(f"#row:not([inert]) #name:text-is('{name}')")


def test_keys_and_a_mouse_correct_rows_and_a_killed_server_loses_nothing(answers, tmp_path, page):
    table, port, out = answers([8, 9, 10]), free_port(), tmp_path / "corrections.jsonl"

    with served([table], tmp_path, port) as address:
        page.goto(address)
        at(page, "8.jpg")
        assert page.inner_text("#context") == MARKUP and page.inner_text("#count") == "3 of 3 left"
        assert "50% sure" in page.inner_text("#proposals") and page.is_hidden("#guess")
        page.keyboard.press("Enter")
        at(page, "9.jpg")
        for key in ("2", "m"):
            page.keyboard.press(key)
        assert page.input_value("#reason") == SAID
        page.keyboard.press("2")
        assert page.input_value("#reason") == "" and not page.locator(".box").count()
        page.keyboard.press("e")
        page.keyboard.type("a dark spot is on the right")
        page.fill("#phrase", "dark spot")
        photo = page.locator("#photo").bounding_box()
        page.mouse.move(photo["x"] + photo["width"] / 2, photo["y"] + photo["height"] / 4)
        page.mouse.down()
        page.mouse.move(photo["x"] + photo["width"] * 0.75, photo["y"] + photo["height"] / 2)
        page.mouse.up()
        elsewhere = urllib.request.Request(address, headers={"Host": "example.org"})
        with pytest.raises(urllib.error.HTTPError, match="400"):
            urllib.request.urlopen(elsewhere)
    page.click("#save")
    page.wait_for_selector("text=The server did not answer")

    with served([table], tmp_path, port):
        page.click("#save")
        at(page, "10.jpg")
        page.keyboard.press("s")
        page.wait_for_selector("text=Only the rows that you skipped are left")
        for name in ("10.jpg", "9.jpg"):
            page.keyboard.press("b")
            at(page, name)
        assert page.input_value("#reason") == "a dark spot is on the right"

    accepted, written = lines(out)
    assert (accepted["accepted_explanation"], accepted["accepted_evidence"]) == (
        SAID,
        {"spot": [BOX]},
    )
    assert (written["answer"], written["evidence"]) == ("right", {"dark spot": [[60, 20, 90, 40]]})
    assert "explanation" not in accepted and page.title() != "ran"


@pytest.mark.long
def test_the_page_says_where_the_model_only_guesses(tmp_path, page):
    shutil.copytree(ROOT / "tests/stored/4", tmp_path, dirs_exist_ok=True)

    with served(["audit"], tmp_path, free_port()) as address:
        page.goto(address)
        page.wait_for_selector("#row:not([inert]) >> text=too weak to tell")

        assert "(a guess)" in page.inner_text("#proposals")
        assert "% sure" not in page.inner_text("#proposals")


@pytest.mark.long
def test_a_finger_answers_a_test_row_blind_behind_the_key(answers, tmp_path, page):
    small = {"width": 375, "height": 667}
    phone = page.context.browser.new_page(viewport=small, has_touch=True, is_mobile=True)
    touch = phone.context.new_cdp_session(phone)

    with served([answers([6], split="test")], tmp_path, free_port(), OFAX_API_KEY="k") as address:
        phone.goto(address)
        for key, sign in (("guess", "text=not this server's API key"), ("k", "#blind")):
            phone.fill("#api_key", key)
            phone.tap("text=Use it")
            phone.wait_for_selector(sign)
        assert SAID not in phone.content() and not phone.locator("#options :checked").count()
        phone.tap("#options input >> nth=0")
        phone.tap("#save")
        phone.wait_for_selector("#row:not([inert]) #proposals mark")
        phone.tap("[aria-label='Delete spot']")
        phone.tap("#draw")
        photo = phone.locator("#photo").bounding_box()
        for kind, share in (("touchStart", 0.25), ("touchMove", 0.5), ("touchMove", 0.75)):
            x, y = photo["x"] + share * photo["width"], photo["y"] + share * photo["height"]
            touch.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]}
            )
        phone.wait_for_timeout(300)  # Or it is a flick, and the next tap only stops that.
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        phone.wait_for_selector("[aria-label='Delete spot']")
        assert phone.evaluate("document.documentElement.scrollWidth") <= 375
        phone.tap("#save")
        phone.wait_for_selector("text=Every row is decided")

    (row,) = lines(tmp_path / "corrections.jsonl")
    assert (row["how_answered"], row["accepted_explanation"]) == ("blind", SAID)
    assert row["evidence"] == {"spot": [[30, 20, 90, 60]]}


@pytest.mark.long
def test_the_tutorials_commands_go_from_predict_to_a_moved_alias(
    tmp_path, runs, page, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    rows = {row["image"]: row for row in tutorials_rows(tmp_path)}
    names = list(rows)
    (tmp_path / "week2").mkdir()
    for name in names[80:96]:
        (tmp_path / "photos" / name).rename(tmp_path / "week2" / name)
    library.shard(task="welds", source=[rows[n] for n in names[:80]], images="photos", out="shards")
    first = library.train(task="welds", data="shards", model="nano", max_steps=12, workers=0)
    library.register(first.folder, name="welds", alias="champion")
    section = (ROOT / "docs/tutorial.md").read_text().partition("## 8.")[2]
    predict, review, *rest = map(shlex.split, re.findall(r"^    ofax (.*)", section, re.MULTILINE))

    assert ofax(*predict) == 0
    with served(review[1:], tmp_path, free_port()) as address:
        page.goto(address)
        for left in range(16, 0, -1):
            page.wait_for_selector(f"#count:text-is('{left} of 16 left')")
            page.wait_for_selector("#row:not([inert])")
            row = rows[page.inner_text("#name")]
            page.check(f"#options input[value={row['answer']}]")
            page.fill("#reason", row["explanation"])
            page.keyboard.press("Enter")
        page.wait_for_selector("text=Every row is decided")
    assert [ofax(*command) for command in rest] == [0, 0, 0]

    said = capsys.readouterr().out
    assert "16 added" in said and "Version 1 gives way: scored again" in said
    client = connect(f"sqlite:///{runs}/mlflow.db")
    assert int(client.get_model_version_by_alias("welds", "champion").version) == 2
    again = library.register(first.folder, name="welds", alias="champion", if_better=True)
    assert again.alias is None and "stays at version 2" in again.note
