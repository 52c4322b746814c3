"""Which autograd context a thread is in."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator

import torch

from gradwire._extension import native


@dataclasses.dataclass(frozen=True)
class Scope:
    """What calls inherit from their thread, for carrying to another."""

    context: int
    grad_enabled: bool

    @staticmethod
    def current() -> "Scope":
        return Scope(native.current_context(), torch.is_grad_enabled())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before = native.exchange_context(self.context)
        try:
            with torch.set_grad_enabled(self.grad_enabled or not self.context):
                yield
        finally:
            native.exchange_context(before)


@contextlib.contextmanager
def outside_context() -> Iterator[None]:
    """What travels meanwhile arrives as it would before training, with no link to the original."""
    before = native.exchange_context(0)
    try:
        yield
    finally:
        native.exchange_context(before)


def checked_id(context_id: int) -> int:
    if not isinstance(context_id, numbers.Integral):
        raise TypeError(f"incompatible function arguments: {context_id!r} is not a context id")
    if not 0 <= context_id < 2**63:
        raise RuntimeError(f"Could not find autograd context with id: {context_id}")
    return int(context_id)
