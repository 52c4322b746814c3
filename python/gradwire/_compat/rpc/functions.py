"""Replaces `torch.distributed.rpc.functions`."""

from gradwire.rpc._calls import async_execution

__all__ = ["async_execution"]
