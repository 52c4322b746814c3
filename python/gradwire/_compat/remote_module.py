"""Replaces `torch.distributed.nn.api.remote_module`."""

from gradwire.nn import RemoteModule

__all__ = ["RemoteModule"]
