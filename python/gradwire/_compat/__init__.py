"""All that exists only so that programs written for `torch.distributed.rpc` run unchanged.

Importing this package does not import torch.
"""

import sys

from gradwire._compat._importing import after_torch

__all__ = ["install"]

_installed = False


def install() -> None:
    """Makes PyTorch's RPC, distributed autograd, DistributedOptimizer and RemoteModule resolve to
    gradwire in this process. Call it before or after `import torch`, any number of times.
    """
    global _installed
    if _installed:
        return
    if "torch" in sys.modules:
        _redirect()
    else:
        after_torch(_redirect)
    _installed = True


def _redirect() -> None:
    from gradwire._compat._redirect import redirect

    redirect()
