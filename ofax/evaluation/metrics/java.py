"""The Java programs that pycocoevalcap ships: Stanford's PTB tokenizer, and METEOR 1.5.

The library's own wrappers write into its install folder, shift rows at a carriage return, and
hang on `|||` in a reference or under a locale with decimal commas. So we run its jars ourselves.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ofax.evaluation.metrics.base import Unavailable

_FENCE = "ofaxnextrow"


def java_command() -> list[str]:
    java = shutil.which("java")
    if java is None:
        raise Unavailable(
            "There is no Java. Install one (apt install default-jre-headless), or score with "
            "--protocol paper, under which only METEOR and SPICE need it."
        )
    return [java, "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]


def _environment() -> dict[str, str]:
    """Without _JAVA_OPTIONS, which would overrule the locale on our command line."""
    return {name: value for name, value in os.environ.items() if name != "_JAVA_OPTIONS"}


def one_line(text: str) -> str:
    return " ".join(text.split())


def ptb_tokenize(texts: Sequence[str]) -> list[str]:
    """Lower-cased PTB tokens without punctuation, joined by spaces."""
    from pycocoevalcap.tokenizer import ptbtokenizer

    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    program = [
        "-cp",
        str(jar),
        "edu.stanford.nlp.process.PTBTokenizer",
        "-preserveLines",
        "-lowerCase",
    ]
    # The tokenizer looks past a line's end. A fixed line between rows keeps them independent.
    lines = "".join(f"{one_line(text)}\n{_FENCE}\n" for text in texts)
    done = subprocess.run(
        [*java_command(), *program], input=lines.encode(), capture_output=True, env=_environment()
    )
    output = done.stdout.decode(errors="replace").split("\n")[: 2 * len(texts)]
    if done.returncode or output[1::2] != [_FENCE] * len(texts):
        raise Unavailable(
            f"The PTB tokenizer failed: {done.stderr.decode(errors='replace')[-300:]}"
        )
    dropped = set(ptbtokenizer.PUNCTUATIONS)
    return [
        " ".join(t for t in line.rstrip().split(" ") if t not in dropped) for line in output[::2]
    ]


class Aligner(AbstractContextManager["Aligner"]):
    """METEOR's Java process, which takes some seconds and a gigabyte to start."""

    def __init__(self) -> None:
        from pycocoevalcap.meteor import meteor

        jar = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
        program = ["-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
        self._process = subprocess.Popen(
            [*java_command(), *program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            env=_environment(),
        )

    def ask(self, parts: Sequence[str], replies: int) -> list[list[float]]:
        assert self._process.stdin and self._process.stdout
        try:
            print(" ||| ".join(parts), file=self._process.stdin, flush=True)
            lines = [self._process.stdout.readline() for _ in range(replies)]
            if all(lines):
                return [[float(value) for value in line.split()] for line in lines]
        except (OSError, ValueError):
            pass
        raise Unavailable("METEOR's Java process failed. It needs 2 GB of free memory.")

    def counts(self, candidate: str, references: Sequence[str]) -> list[float]:
        """One row's lengths, matches and chunks. A corpus's counts are the sum of its rows'."""
        texts = [one_line(text.replace("|||", " ")) for text in (*references, candidate)]
        (counts,) = self.ask(["SCORE", *texts], 1)
        if counts[-3] == 1 and counts[-2:] == counts[:2]:
            counts[-3] = 0  # METEOR does not count the one chunk of a perfect match.
        return counts

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
