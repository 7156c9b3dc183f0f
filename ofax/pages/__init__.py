"""The web pages: Jinja templates, with their styles and scripts inlined so that each stands alone.

Users' texts reach a page through Jinja's escaping or as JSON that scripts put in `textContent`.
Each page's policy also lets only its own script run, and lets it load nothing from elsewhere.
"""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import jinja2

_FOLDER = Path(__file__).parent
_DRAWN_ON = ("ask", "review")
COLOURS = ("#ffd400", "#5ee1ff", "#ff9ad5", "#9dff7a", "#ffb15c", "#c9b3ff")
"""Of boxes and their phrases."""


def render_page(name: str, **values: Any) -> str:
    style = (_FOLDER / "style.css").read_text("utf-8")
    parts = sorted(_FOLDER.glob(f"{name}.*.js"))
    shared = [_FOLDER / "common.js", *([_FOLDER / "drawing.js"] if name in _DRAWN_ON else [])]
    scripts = [*shared, *parts, *_FOLDER.glob(f"{name}.js")]
    script = "".join(file.read_text("utf-8") for file in scripts)
    script = f'"use strict";\nconst COLOURS = {json.dumps(COLOURS)};\n{script}'
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src 'self' data:; connect-src 'self'"
    )
    return render_fragment(name, script=script, style=style, policy=policy, **values)


def render_fragment(name: str, /, **values: Any) -> str:
    """A template alone, as a notebook takes it."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(f"{name}.html").render(**values)
