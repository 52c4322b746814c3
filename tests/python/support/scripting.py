"""TorchScript's compilers. torch 2.16 has them only under these private names."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
