"""The chat template of an export, in transformers' Jinja and in llama.cpp's."""

import shutil

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from ofax.models.vlm.instructing import as_trained
from tests.helpers import run

OWN = "{% for turn in messages %}[{{ turn['role'] }}:{{ turn['content'] }}]{% endfor %}"
KNOWN = {"Which side?": 'Which side? choices: {{ left }}; "right"\nSay why.'}
TEMPLATE = as_trained(OWN, ["Say why."], KNOWN, "")


@pytest.mark.parametrize(
    ("sent", "trained"),
    [
        ("which side <__media_a1__>", f"<__media_a1__>{KNOWN['Which side?']}"),
        ("<__media__>\n<__media__>Why?", "<__media__><__media__>Why?\nSay why."),
        ("Why?\nSay why.", "Why?\nSay why."),
    ],
)
def test_a_bare_question_becomes_the_trained_prompt_after_its_pictures(sent, trained):
    chat = [{"role": "user", "content": sent}]

    (rendered,), _ = render_jinja_template([chat], chat_template=TEMPLATE)

    assert rendered == f"[user:{trained}]"


@pytest.mark.skipif(not shutil.which("llama-template-analysis"), reason="llama.cpp is missing")
def test_llama_cpp_runs_the_template_and_adds_the_instruction(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)

    done = run("llama-template-analysis", "--template-file", tmp_path / "chat.jinja")

    assert "\nSay why.]" in done.stdout + done.stderr
