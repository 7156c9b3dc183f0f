"""`ofax plan` counts any architecture's memory. Here it stands beside counts made in other ways."""

import json
import warnings

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from ofax.models.loading import load_model
from ofax.models.vlm.recompute import recomputing_gates
from ofax.models.vlm.weights import import_peft
from tests.helpers import LORA, ofax, settings
from tests.models.tiny_vlm import FAMILIES, MAKERS, save_tiny_vlm
from trainer.hardware import footprint
from trainer.hardware.stand_ins import training_pass

GIB = 2**30
TEMPLATE = 30
"""About so many tokens frame a turn."""


@pytest.mark.parametrize("family", FAMILIES)
def test_a_count_is_near_what_the_allocator_sees_of_a_real_pass(family, tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "PHOTO", (128, 96))
    config = settings("shards", None, model=str(save_tiny_vlm(tmp_path, family)), **LORA)
    counted = footprint.footprint(config, on_gpu=False)
    model = load_model(config)
    model.prepare_training(config)
    batch = footprint._batch(model, footprint._made_up_row(model), 3)

    with torch.profiler.profile(profile_memory=True) as profile:
        training_pass(model, config, batch, torch.device("cpu"))

    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0)
    assert counted.pass_bytes + 3 * counted.example_bytes == pytest.approx(
        int(held.max()), rel=0.15
    )


def published_shapes(name, folder):
    """Qwen2.5-VL-7B or Qwen3.5-9B without weights, with the tiny model's template."""
    tiny, processor = MAKERS[name]()
    ids = {
        key: value for key, value in tiny.to_dict().items() if key.endswith("_token_id") and value
    }
    if name == "qwen2.5":
        text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
        text |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064}
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e6,
            "mrope_section": [16, 24, 24],
        }
        config = transformers.Qwen2_5_VLConfig(
            text_config=text, vision_config={"hidden_size": 1280}, **ids
        )
    else:
        text = {
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 32,
            "vocab_size": 248_320,
        }
        config = transformers.Qwen3_5Config(
            text_config=text, vision_config={"out_hidden_size": 4096}, **ids
        )
    config.save_pretrained(folder)
    processor.image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=config.vision_config.patch_size
    )
    processor.tokenizer.add_tokens([f"spare{n}" for n in range(int(0.9 * text["vocab_size"]))])
    processor.save_pretrained(folder)
    return config


class Tracker(MemTracker):
    """Without its figures for each module, which take many minutes at this size."""

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = None


def plain_peak(config, rows, tokens, checkpointing):
    """GiB of a LoRA step in plain transformers and PEFT, by torch's own tracker."""
    peft = import_peft()
    warnings.filterwarnings("ignore", "The module hierarchy tracking")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with torch.device("meta"):
            network = transformers.AutoModelForImageTextToText.from_config(
                config, dtype=torch.bfloat16
            )
            language = network.model.language_model
            peft.inject_adapter_in_model(
                peft.LoraConfig(r=16, target_modules="all-linear"), language
            )
        for layer in language.modules():  # As in ofax: autocast would only cast it back.
            layer.cast_input_dtype_enabled = False
        adapters = {module for name, module in language.named_modules() if ".lora_" in name}
        for module in network.modules():
            for name, weight in module.named_parameters(recurse=False):
                trains = module in adapters
                module._parameters[name] = torch.nn.Parameter(
                    torch.empty(weight.shape, dtype=torch.float32 if trains else torch.bfloat16),
                    trains,
                )
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype)
        if checkpointing:
            network.activation_checkpointing_enable({"use_reentrant": False})
            network.disable_input_require_grads()
        optimizer = torch.optim.AdamW(
            [p for p in network.parameters() if p.requires_grad], foreach=False
        )
        tracker = Tracker()
        with tracker, torch.enable_grad():
            tracker.track_external(*network.parameters())
            state = [
                torch.zeros_like(p) for p in optimizer.param_groups[0]["params"] for _ in range(3)
            ]
            ids = torch.zeros(rows, tokens, dtype=torch.long)
            with torch.autocast("cpu", torch.bfloat16), recomputing_gates():
                states = language.train()(
                    ids, attention_mask=torch.ones_like(ids), use_cache=False
                )[0]
                logits = network.lm_head(states[:, -footprint.TARGET_TOKENS :].flatten(0, 1))
            torch.nn.functional.cross_entropy(
                logits.float(), ids[:, -footprint.TARGET_TOKENS :].flatten()
            ).backward()
            del state
    return (
        sum(
            peak["Total"]
            for device, peak in tracker.get_tracker_snapshot("peak").items()
            if device.type == "cpu"
        )
        / GIB
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "checkpointing"), [("qwen2.5", False), ("qwen2.5", True), ("qwen3.5", False)]
)
def test_the_plan_at_published_shapes_is_within_15_percent_of_torchs_own_count(
    name, checkpointing, tmp_path, capsys
):
    config = published_shapes(name, tmp_path)
    pixels = 300 * (2 * config.vision_config.patch_size) ** 2  # 20 x 15 tokens.
    how = ["--lora=16", f"--max-pixels={pixels}", "--micro-batch-size=8", "--eval-every=0"]
    how += ["--activation-checkpointing"] * checkpointing

    assert (
        ofax(
            "plan",
            "--model",
            tmp_path,
            "--ranks=1",
            "--memory-gb=900",
            "--device=cuda",
            "--json",
            *how,
        )
        == 0
    )

    found = json.loads(capsys.readouterr().out)
    weights = 2 * found["parameters"] / GIB
    planned = found["stages"]["0"]["memory_gb"] - 1  # Without CUDA's context.
    counted = plain_peak(
        config, 8, 300 + footprint.PROMPT_TOKENS + footprint.TARGET_TOKENS + TEMPLATE, checkpointing
    )
    assert planned - weights == pytest.approx(counted - weights, rel=0.15)


@pytest.mark.long
@pytest.mark.parametrize(
    ("more", "limit", "least"), [([], 24, 15.4), (["--quantize=4bit"], 12, 7.2)]
)
def test_lora_on_seven_billion_parameters_fits_a_small_gpu(tmp_path, capsys, more, limit, least):
    published_shapes("qwen2.5", tmp_path)
    lean = [
        "--lora=16",
        f"--max-pixels={266 * 28**2}",
        "--activation-checkpointing",
        "--micro-batch-size=1",
    ]

    ofax(
        "plan",
        "--model",
        tmp_path,
        "--ranks=1",
        f"--memory-gb={limit}",
        "--device=cuda",
        "--json",
        *lean,
        *more,
    )

    found = json.loads(capsys.readouterr().out)
    assert found["parameters"] - found["trained_parameters"] == 8_292_166_656
    assert found["stages"]["0"]["fits"] and found["stages"]["0"]["memory_gb"] > least + 1
