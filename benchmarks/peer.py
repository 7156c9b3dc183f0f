"""The OFA makers' own model, from ModelScope, set up to run on our weights and rows.

OFAX_PEER names a folder that holds `modelscope` and `trl`. Without it, they are installed under
.venv for the benchmark alone. Of ModelScope, only the OFA folder is imported.
"""

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ofax.models.batch import Batch
from ofax.models.ofa.config import BOS, EOS, PAD
from ofax.models.ofa.convert import HUB_NAMES
from ofax.models.ofa.model import Ofa

FOLDER = Path(os.environ.get("OFAX_PEER") or Path(sys.prefix, "ofax-peer"))


def install(package: str) -> None:
    if not (FOLDER / package.partition("=")[0]).exists():
        command = ["-m", "pip", "install", "-q", "--no-deps", "--target", str(FOLDER), package]
        subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)


def _import() -> Any:
    """It wants nothing from fairseq but a LayerNorm, which is torch's."""
    modules = {name: types.ModuleType(name) for name in ("peer_ofa", "fairseq", "fairseq.modules")}
    modules["peer_ofa"].__path__ = [str(FOLDER / "modelscope/models/multi_modal/ofa")]
    vars(modules["fairseq.modules"])["LayerNorm"] = torch.nn.LayerNorm
    sys.modules.update(modules)
    module = importlib.import_module("peer_ofa.modeling_ofa")
    module.OFAConfig.forced_bos_token_id = None
    return module


def _hub_name(name: str) -> str:
    parts = name.split(".")
    if parts[1] == "layers":
        theirs = {ours: hub for hub, ours in HUB_NAMES[parts[0]].items()}
        parts[3] = theirs.get(parts[3], parts[3])
    return ".".join(parts)


def peer_model(ours: Ofa) -> Any:
    module, size = _import(), ours.config
    shape = {"layers": None, "attention_heads": size.heads, "ffn_dim": 4 * size.width}
    fields = {
        f"{stack}_{name}": value
        for stack in ("encoder", "decoder")
        for name, value in shape.items()
    }
    fields |= {"encoder_layers": size.encoder_layers, "decoder_layers": size.decoder_layers}
    config = module.OFAConfig(
        **fields,
        vocab_size=size.vocabulary,
        d_model=size.width,
        resnet_type=f"resnet{3 * sum(size.trunk_blocks) + 11}",
        dropout=0.1,
        encoder_drop_path_rate=0.1,
        decoder_drop_path_rate=0.1,
    )
    model = module.OFAModel(config)
    state = {_hub_name(name): tensor for name, tensor in ours.state_dict().items()}
    for tied in ("decoder.embed_tokens.weight", "decoder.output_projection.weight"):
        state[tied] = state["encoder.embed_tokens.weight"]
    model.load_state_dict(state, strict=False)  # The check of loss and text shows what this misses.
    for table in (
        model.encoder.embed_tokens,
        model.decoder.embed_tokens,
        model.decoder.output_projection,
    ):
        table.requires_grad_(False)
    return model


def _source(batch: Batch) -> dict[str, Tensor]:
    source = batch.inputs["source"]
    return {
        "input_ids": source,
        "patch_images": (batch.inputs["pixels"].float() / 127.5 - 1).contiguous(),
        "patch_masks": torch.ones(len(source), dtype=torch.bool, device=source.device),
    }


def peer_loss(model: Any, batch: Batch) -> Tensor:
    """Summed over the real targets, from logits at every position, as the authors compute it."""
    logits = model(**_source(batch), decoder_input_ids=batch.inputs["decoder_input"]).logits
    targets = torch.full_like(batch.inputs["decoder_input"], PAD).flatten()
    targets[batch.inputs["target_places"]] = batch.targets
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(),
        targets,
        ignore_index=PAD,
        label_smoothing=0.1,
        reduction="sum",
    )


def peer_generate(model: Any, batch: Batch, tokens: int) -> list[list[int]]:
    """A greedy loop around the peer's own cache."""
    source = _source(batch)
    memory, cache = model.encoder(**source), None
    ids = torch.full_like(source["input_ids"][:, :1], BOS)
    # `OFAModel.forward` sizes this mask for the whole prefix, which fails with a cache.
    states = memory.last_hidden_state
    mask = sys.modules[type(model).__module__]._expand_mask(memory.padding_mask, states.dtype, 1)
    for position in range(tokens):
        output = model.decoder(
            input_ids=ids,
            encoder_hidden_states=states,
            encoder_attention_mask=mask,
            src_pos_embed=memory.position_embedding,
            past_key_values=cache,
            use_cache=True,
        )
        logits, cache = output.last_hidden_state[:, -1], output.past_key_values
        logits[:, [PAD] if position else [PAD, EOS]] = -torch.inf
        ids = torch.cat([ids, logits.argmax(1, keepdim=True)], 1)
    rows = [[*row, EOS] for row in ids[:, 1:].tolist()]
    return [row[: row.index(EOS) + 1] for row in rows]
