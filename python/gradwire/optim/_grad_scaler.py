"""Loss scaling for float16, with gradients on many workers."""

from typing import Any

import torch

from gradwire._torch.optimizers import GradScalerBase
from gradwire.optim._optimizer import DistributedOptimizer


class GradScaler(GradScalerBase):
    """A `torch.amp.GradScaler` that takes a DistributedOptimizer too.

    The gradients are unscaled on their owners, and if one owner finds one that is not finite, none
    steps.
    """

    __module__ = "gradwire.optim"

    _context_id: int | None = None

    def unscale_(self, optimizer: torch.optim.Optimizer, context_id: int | None = None) -> None:
        """Unscales the context's gradients, or `.grad`."""
        if context_id is not None:
            self._context_id = context_id
        try:
            super().unscale_(optimizer)
        finally:
            self._context_id = None

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Passes the arguments, such as a context's id, on to the optimizer's `step`."""
        if not isinstance(optimizer, DistributedOptimizer):
            return super().step(optimizer, *args, **kwargs)
        self._context_id = args[0] if args else kwargs.get("context_id")
        optimizer._in_own_scaler = True
        try:
            return super().step(optimizer, *args, **kwargs)
        finally:
            self._context_id = None
            optimizer._in_own_scaler = False

    def _unscale_remote(self, optimizer: DistributedOptimizer, factor: float) -> bool | None:
        return optimizer._unscale(self._context_id, factor)
