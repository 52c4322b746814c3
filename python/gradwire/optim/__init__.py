"""An optimizer over parameters on many workers."""

from gradwire.optim._grad_scaler import GradScaler
from gradwire.optim._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "GradScaler"]
