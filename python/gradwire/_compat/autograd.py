"""Replaces `torch.distributed.autograd`."""

from gradwire.autograd import attach, backward, context, get_gradients

__all__ = ["DistAutogradContext", "attach", "backward", "context", "get_gradients", "is_available"]


class DistAutogradContext:
    """The class that libraries name in annotations. Programs know a context only by its id."""

    def __init__(self) -> None:
        raise TypeError("DistAutogradContext has no constructor; use `with context() as id`")


def is_available() -> bool:
    return True
