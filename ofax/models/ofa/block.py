"""The unit that is recomputed to save memory, and that ZeRO-3 gathers as one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    compute: Callable[..., Tensor]
    compiled: Callable[..., Tensor] | None = None
    """`compute` through torch.compile. It serves training only: decoding's shapes never repeat."""
    recompute = False

    def forward(self, *inputs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return self.compute(*inputs)
        compute = functools.partial(self.compiled, self) if self.compiled else self.compute
        if not self.recompute:
            return compute(*inputs)
        return checkpoint(
            compute,
            *inputs,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), self._statistics_untouched()),
        )

    @contextmanager
    def _statistics_untouched(self) -> Iterator[None]:
        """Recomputing must not count a batch twice in BatchNorm's running statistics."""
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.momentum = 0.0
        try:
            yield
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
