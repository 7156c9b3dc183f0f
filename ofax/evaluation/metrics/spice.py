"""SPICE, if its parser has been installed by hand."""

import subprocess
from pathlib import Path

import numpy as np

from ofax.evaluation.metrics.base import Corpus, Metric, Unavailable
from ofax.evaluation.metrics.java import java_command
from ofax.evaluation.metrics.tokens import english_tokens_of
from ofax.evaluation.statistics import Statistic, mean


def spice(corpus: Corpus) -> Statistic:
    from pycocoevalcap.spice import spice as library

    tokens = english_tokens_of(corpus)
    java_command()
    folder = Path(library.__file__).with_name("lib")
    jars = [f"stanford-corenlp-3.6.0{tail}.jar" for tail in ("", "-models")]
    if not all((folder / jar).is_file() for jar in jars):  # The library would download 400 MB.
        raise Unavailable(
            f"SPICE needs Java 8, and {' and '.join(jars)} from Stanford CoreNLP in the folder "
            "pycocoevalcap/spice/lib of this Python environment."
        )
    said = {place: [text] for place, text in enumerate(tokens.explanations)}
    try:
        _, rows = library.Spice().compute_score(dict(enumerate(tokens.references)), said)
    except (subprocess.CalledProcessError, OSError) as error:
        raise Unavailable(f"SPICE failed ({error}). It needs Java 8 and 8 GB of memory.") from None
    return mean(np.nan_to_num([row["All"]["f"] for row in rows]))


METRIC = Metric("spice", "SPICE", spice, "Objects and relations shared with the references.")
