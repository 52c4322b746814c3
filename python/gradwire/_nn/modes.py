"""The grad, inference and autocast modes, which belong to a thread, as a value that can travel."""

import contextlib
from collections.abc import Iterator

import torch

# Grad, inference, autocast's cache, and the name of autocast's dtype for each type of device.
Modes = tuple[bool, bool, bool, dict[str, str]]


def current_modes() -> Modes | None:
    """None if they are those of a new thread."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = torch._C._is_any_autocast_enabled()
    if grad and not inference and not autocast:
        return None
    dtypes = {
        kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        for kind in (torch._C._autocast_supported_devices() if autocast else ())
        if torch.is_autocast_enabled(kind)
    }
    return grad, inference, torch.is_autocast_cache_enabled(), dtypes


@contextlib.contextmanager
def entered(modes: Modes) -> Iterator[None]:
    grad, inference, cache, dtypes = modes
    with contextlib.ExitStack() as stack:
        if inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(grad))
        for kind, name in dtypes.items():
            stack.enter_context(_autocast(kind, getattr(torch, name), cache))
        yield


@contextlib.contextmanager
def _autocast(kind: str, dtype: torch.dtype, cache: bool) -> Iterator[None]:
    """torch.autocast turns itself off on a worker that lacks the device, and so for every
    RemoteModule further on.
    """
    enabled_before, dtype_before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    cache_before = torch.is_autocast_cache_enabled()
    torch.set_autocast_enabled(kind, True)
    torch.set_autocast_dtype(kind, dtype)
    torch.set_autocast_cache_enabled(cache)
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
        torch.set_autocast_enabled(kind, enabled_before)
        torch.set_autocast_dtype(kind, dtype_before)
        torch.set_autocast_cache_enabled(cache_before)
