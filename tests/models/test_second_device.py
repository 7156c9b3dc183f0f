"""Nothing that a model needs is left on the host when it trains or answers on a device."""

import pytest
import torch
from torch.nn import functional

from ofax.common.hardware import autocast
from ofax.models.loading import load_model
from ofax.models.ofa.cpu.kernels import stock_kernels
from ofax.models.options import Decoding, ModelOptions
from ofax.predict import Predictor
from ofax.predict.local import LocalModel
from ofax.tasks import get_task
from tests.helpers import settings
from tests.models.tiny_vlm import save_tiny_vlm
from tests.second_device import DEVICE, Refused, SecondDevice
from trainer.data import open_data


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.arange(2),
        lambda x: torch.ones(2)[x.long() - 1],
        lambda x: (2 * x).numpy(),
        lambda x: functional.layer_norm(x.bfloat16(), [2], x),
    ],
)
def test_the_second_device_refuses_what_cuda_refuses(fault):
    fault(torch.ones(2))

    with SecondDevice(), pytest.raises(Refused):
        fault(torch.ones(2).to(DEVICE))


@pytest.mark.parametrize("kind", ["ofa", "smolvlm", "qwen3", "qwen2.5", "qwen3.5"])
def test_a_model_trains_and_decodes_on_it(kind, shards, tmp_path):
    start = {"model": "nano", "resolution": 32}
    if kind != "ofa":
        start = {"model": str(save_tiny_vlm(tmp_path, kind)), "lora": 2}
    model = load_model(options := ModelOptions(**start, max_new_tokens=12))
    model.prepare_training(options)
    model.hold_for_training(options, "bf16", DEVICE)
    examples = [rows[0] for rows in open_data(settings(shards, None)).train.values()]
    prompts = [get_task(e.task).prompt(e, get_task(e.task).target(e)) for e in examples]
    (batch,) = model.processor.batches(prompts, 3)
    (shared,) = model.processor.batches(2 * prompts, 6, shares=True)

    with stock_kernels(), SecondDevice():
        predictor = Predictor(LocalModel(model.to(DEVICE), "bf16", DEVICE))
        with autocast("bf16", DEVICE):
            assert model(batch.to(DEVICE)).device == model(shared.to(DEVICE)).device == DEVICE
            assert model.reply_logits(batch.to(DEVICE), [[7, 8]] * 6).device == DEVICE
        for how in ({"rank_answers": True}, {"beams": 2}, {"sample": True, "ask_why": True}):
            said = predictor.complete(prompts, decoding=Decoding(**how))
            assert all(0 <= prediction.confidence <= 1 for prediction in said)
