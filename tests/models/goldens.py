"""The authors' results on seeded weights; tests/reference/goldens/README.md describes them."""

import numpy as np
import torch

from ofax.models.batch import Batch
from ofax.models.decoding import Search
from ofax.models.ofa.config import EOS, PAD, SIZES
from ofax.models.ofa.model import Ofa
from tests.helpers import REFERENCE
from tests.reference import seeded


def arrays(size):
    return np.load(REFERENCE / f"goldens/{size}.npz")


def seeded_model(size):
    config = SIZES[size].replace(resolution=int(arrays(size)["resolution"]))
    weights = seeded.state_dict(size)
    tensors = {
        name: weights.get(name, torch.tensor(0))  # BatchNorm's counters are not seeded.
        for name in Ofa.outline(config).state_dict()
    }
    return Ofa.from_tensors(config, (), tensors, size).eval()


def golden_batch(golden):
    names, targets = (
        [str(name) for name in golden["image_names"]],
        torch.tensor(golden["target_ids"]).long(),
    )
    inputs = {
        "pixels": torch.stack([seeded.pixels(name, int(golden["resolution"])) for name in names]),
        "image_keys": names,
        "source": torch.tensor(golden["source_ids"]).long(),
        "decoder_input": torch.tensor(golden["decoder_input_ids"]).long(),
        "target_places": (targets != PAD).flatten().nonzero()[:, 0],
    }
    return Batch(inputs, targets[targets != PAD], (0, 1, 2))


def logit_error(logits, golden):
    expected = golden["logits"][golden["target_ids"] != PAD]
    return np.abs(
        logits.detach().float().cpu().numpy()[:, golden["vocab_columns"]] - expected
    ).max()


def unpadded(rows):
    return [[token for token in row if token != PAD] for row in rows.tolist()]


def greedy(model, batch):
    """As the authors give them: with an end token also where they were cut off."""
    outputs = model.generate(batch, Search(32))
    return [output.ids + [EOS] * (not output.ended([EOS])) for output in outputs]
