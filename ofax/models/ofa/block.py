"""The unit that is recomputed to save memory, and that is compiled as one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    compute: Callable[..., Tensor]
    varying: ClassVar[tuple[tuple[int, ...], ...]] = ()
    """For each of `compute`'s arguments, the dimensions that are a text's length."""
    compiled: Callable[..., Tensor] | None = None
    """`compute` through torch.compile. It serves training only: decoding's shapes never repeat."""
    recompute = False

    def forward(self, *inputs: Any) -> Tensor:
        if not (self.recompute and torch.is_grad_enabled()):
            return self._run(*inputs)
        return checkpoint(
            self._run,
            *inputs,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), self._statistics_untouched()),
        )

    def mixed_precision(self) -> AbstractContextManager[None]:
        """Surrounds `compute`. A block that does not define it leaves precision to autocast."""
        return nullcontext()

    def set_compiled(self, on: bool, backend: Any = "inductor") -> None:
        """All blocks of one class and shape share a graph, whatever the lengths of their texts."""
        self.compiled = None
        if on:
            # With torch's own random numbers, compiling does not change what dropout drops.
            options: Any = {"fallback_random": True} if backend == "inductor" else None
            compute = type(self).compute
            self.compiled = torch.compile(compute, backend=backend, dynamic=False, options=options)
            limits = torch._dynamo.config  # The trunk alone has six shapes, of the eight allowed.
            limits.recompile_limit = max(limits.recompile_limit, 64)

    def _run(self, *inputs: Any) -> Tensor:
        with self.mixed_precision():
            if self.compiled is None or not torch.is_grad_enabled():
                return self.compute(*inputs)
            for tensor, dimensions in zip(inputs, self.varying, strict=False):
                torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
            return self.compiled(self, *inputs)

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
