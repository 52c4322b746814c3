"""Trains one PyTorch model across processes and machines."""

import importlib
from typing import TYPE_CHECKING

from gradwire._exceptions import CallTimeout, WorkerLost
from gradwire._torch_series import check_torch_series as _check_torch_series

__version__ = "0.1.0"
__all__ = [
    "CallTimeout",
    "Placement",
    "WorkerLost",
    "autograd",
    "install",
    "nn",
    "optim",
    "owner",
    "placement",
    "rpc",
    "spawn",
    "split",
    "status",
    "trace",
]

_check_torch_series()

if TYPE_CHECKING:  # which must not see `__getattr__`, or it would accept any name
    from gradwire import autograd, nn, optim, rpc
    from gradwire._compat import install
    from gradwire._split import Placement, owner, placement, spawn, split
    from gradwire.observe import status, trace
else:

    def __getattr__(name: str) -> object:
        # The submodules import torch, which the command line should not have to wait for.
        if name == "install":
            return importlib.import_module("gradwire._compat").install
        if name in ("status", "trace"):
            return getattr(importlib.import_module("gradwire.observe"), name)
        if name in ("Placement", "owner", "placement", "spawn", "split"):
            return getattr(importlib.import_module("gradwire._split"), name)
        if name in __all__:
            return importlib.import_module(f"gradwire.{name}")
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
