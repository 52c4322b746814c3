"""Replaces `torch.distributed.optim.optimizer`."""

from gradwire.optim import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
