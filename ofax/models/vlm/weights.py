"""Which of a transformers model's weights train, and in what form each is held.

The model has three parts: the image encoder (its tower), the connector, and the language model.
"""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ofax.common.imports import import_without
from ofax.errors import OfaxError
from ofax.models.base import Adapter, Gather
from ofax.models.options import ModelOptions

ADAPTER = "default"
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def tower_of(network: Any) -> Any:
    return network.get_encoder(modality="image")


def _embeddings(network: Any) -> list[nn.Module]:
    return [network.get_input_embeddings(), network.get_output_embeddings()]


def note_untied_head(network: Any) -> None:
    """transformers keeps a stored output head even where the config says that it is tied. Whatever
    is built from that config later must have the head too.
    """
    table, head = _embeddings(network)
    if table.weight is not head.weight:
        network.config.tie_word_embeddings = False
        network.config.get_text_config().tie_word_embeddings = False


def image_parameters(network: Any) -> list[nn.Parameter]:
    """The tower's and the connector's."""
    language = {
        p for part in (network.get_decoder(), *_embeddings(network)) for p in part.parameters()
    }
    return [parameter for parameter in network.parameters() if parameter not in language]


def choose_trained(network: Any, options: ModelOptions) -> None:
    connector = options.train_vision if options.train_connector is None else options.train_connector
    if options.lora:
        peft = import_peft()
        alpha, targets = options.lora_alpha, _targets(network, options, bool(connector))
        config = peft.LoraConfig(
            r=options.lora, lora_alpha=alpha or 2 * options.lora, target_modules=targets
        )
        peft.inject_adapter_in_model(config, network, ADAPTER)
        for layer in adapted_layers(network).values():
            layer.__class__ = _lean_adapter()
    elif not connector:
        for parameter in image_parameters(network):
            parameter.requires_grad_(False)
    tower_of(network).requires_grad_(bool(options.train_vision))
    for module in _embeddings(network):
        module.requires_grad_(bool(options.train_embeddings))


@functools.cache
def _lean_adapter() -> type:
    class LeanLinear(import_peft().tuners.lora.Linear):  # type: ignore[misc]
        def forward(self, x: Tensor) -> Tensor:
            """PEFT's result with fewer passes over wide tensors. It scales the narrow one, and
            leaves casts to autocast.
            """
            result = self.base_layer(x)
            narrow = self.lora_A[ADAPTER](x) * self.scaling[ADAPTER]
            return (result + self.lora_B[ADAPTER](narrow)).to(result.dtype)

    return LeanLinear


def import_bitsandbytes() -> None:
    """Imported in the usual way, on some CPUs it would fetch and run a kernel from the hub."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    import_without("bitsandbytes", "kernels")


def import_peft() -> Any:
    import_bitsandbytes()  # Before PEFT does.
    import peft

    return peft


def _targets(network: Any, options: ModelOptions, connector: bool) -> list[str]:
    excluded = {*_embeddings(network), *tower_of(network).modules()}
    allowed = set((network if connector else network.get_decoder()).modules()) - excluded
    names = [n for n, m in network.named_modules() if isinstance(m, nn.Linear) and m in allowed]
    if not options.lora_targets:
        return names
    wanted = {word.strip() for word in options.lora_targets.split(",")}
    if unknown := wanted - (kinds := {name.rpartition(".")[2] for name in names}):
        raise OfaxError(
            f"This model has no linear layer {unknown.pop()!r}. Give --lora-targets some of "
            f"{','.join(sorted(kinds))}."
        )
    return [name for name in names if name.rpartition(".")[2] in wanted]


def adapted_layers(network: Any) -> dict[str, Any]:
    return {name: module for name, module in network.named_modules() if hasattr(module, "lora_A")}


def adapter_of(network: Any, gather: Gather) -> Adapter | None:
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    layers = adapted_layers(network)
    if not layers or not all(".lora_" in name for name in trained):
        return None
    one = next(iter(layers.values()))
    config = {"peft_type": "LORA", "r": one.r[ADAPTER], "lora_alpha": one.lora_alpha[ADAPTER]}
    tensors = {peft_name(name): gather(parameter) for name, parameter in trained.items()}
    return Adapter({**config, "target_modules": list(layers)}, tensors)


def peft_name(name: str) -> str:
    return f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}"


def exchange_merged(network: Any, old: Adapter | None, new: Adapter | None) -> None:
    """Takes one set of adapters out of the weights, and merges another."""
    for adapter, sign in ((old, -1), (new, 1)):
        assert adapter
        scale = sign * adapter.config["lora_alpha"] / adapter.config["r"]
        for name in adapter.config["target_modules"]:
            up, down = (adapter.tensors[peft_name(f"{name}.lora_{side}.weight")] for side in "BA")
            network.get_submodule(name).weight.data.addmm_(up, down, alpha=scale)


def hold_for_training(network: Any, frozen: torch.dtype) -> None:
    for parameter in network.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen)


def hold_for_inference(network: Any, products: torch.dtype) -> None:
    """The result is that of fp32 weights under autocast, in about half the memory."""
    tied = set(network.get_input_embeddings().parameters())
    for module in network.modules():
        for parameter in module.parameters(recurse=False):
            lowered = type(module) in _PRODUCTS and parameter not in tied
            parameter.data = parameter.data.to(products if lowered else torch.float32)


def quantizable(network: Any) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
    """The language model's frozen linear layers, each with its parent and its name there."""
    for parent in list(network.get_decoder().modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and not layer.weight.requires_grad:
                yield parent, name, layer


def never_quantized(network: Any) -> list[str]:
    """The names of the outermost modules that hold linear layers and no language model."""
    decoder = network.get_decoder()

    def outside(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if child is decoder:
                continue
            if decoder in child.modules():
                yield from outside(child, f"{prefix}{name}.")
            elif any(isinstance(layer, nn.Linear) for layer in child.modules()):
                yield prefix + name

    return list(outside(network, ""))


def quantize(network: Any, dtype: torch.dtype, device: torch.device) -> None:
    """NF4, one layer at a time. The scales are not quantized again, so that quantizing what
    `whole` gives back yields the same weights, as a resume needs.
    """
    from bitsandbytes.nn import Linear4bit, Params4bit

    form = {"compress_statistics": False, "quant_type": "nf4"}
    for parent, name, layer in list(quantizable(network)):
        sizes = layer.in_features, layer.out_features
        small = Linear4bit(*sizes, bias=False, compute_dtype=dtype, device="meta", **form)
        small.weight = Params4bit(layer.weight.data, requires_grad=False, module=small, **form)
        small.bias = layer.bias
        # Left on, a CPU repacks the weights for inference, and they can no longer be saved.
        small.support_avx512bf16_for_cpu = False
        layer.weight = nn.Parameter(torch.empty(0))
        setattr(parent, name, small.to(device))


def whole(tensor: Tensor) -> Tensor:
    """A weight's value, also if it is quantized."""
    if (state := getattr(tensor, "quant_state", None)) is None:
        return tensor
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(tensor.data, state)
