"""The private hooks of `torch.optim.Optimizer` and `GradScaler`, and the global step hook."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_StateDict = dict[str, Any]


@functools.cache
def hook_all_steps(hook: Callable[[torch.optim.Optimizer, Any, Any], None]) -> None:
    """Runs `hook` after each step of every optimizer in this process, from now on."""
    register_optimizer_step_post_hook(hook)


def abandon_scaler_step(holder: object) -> None:
    """A GradScaler remembers `unscale_` until `update`, and its state dict does not have that."""
    if isinstance(holder, torch.amp.GradScaler) and holder.is_enabled():
        holder._per_optimizer_states.clear()


class OptimizerBase(torch.optim.Optimizer):
    """An optimizer whose subclass makes its own state dicts, and may refuse a GradScaler."""

    def _before_scaler_step(self) -> None:
        """Runs at the start of `GradScaler.step`."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        self._before_scaler_step()
        return False

    def _run_pre_save_hooks(self) -> None:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)

    def _run_post_save_hooks(self, state: _StateDict) -> _StateDict:
        return self._run_state_hooks(self._optimizer_state_dict_post_hooks.values(), state)

    def _run_pre_load_hooks(self, state: _StateDict) -> _StateDict:
        return self._run_state_hooks(self._optimizer_load_state_dict_pre_hooks.values(), state)

    def _run_post_load_hooks(self) -> None:
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _run_state_hooks(
        self, hooks: Iterable[Callable[..., _StateDict | None]], state: _StateDict
    ) -> _StateDict:
        for hook in hooks:
            if (replacement := hook(self, state)) is not None:
                state = replacement
        return state


class GradScalerBase(torch.amp.GradScaler):
    """A GradScaler whose subclass unscales the gradients of an OptimizerBase."""

    def _unscale_remote(self, optimizer: Any, factor: float) -> bool | None:
        """Returns whether all gradients are finite, or None if there are none."""
        raise NotImplementedError

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        if not isinstance(optimizer, OptimizerBase):
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        finite = self._unscale_remote(optimizer, inv_scale.item())
        return {} if finite is None else {found_inf.device: found_inf.fill_(not finite)}
