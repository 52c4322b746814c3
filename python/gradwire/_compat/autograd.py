"""Stands for `torch.distributed.autograd`."""

from gradwire.autograd import attach, backward, context, get_gradients

__all__ = ["attach", "backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True
