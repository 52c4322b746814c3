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
    "cluster",
    "install",
    "load",
    "nn",
    "optim",
    "owner",
    "pipeline",
    "placement",
    "recovery",
    "rpc",
    "save",
    "spawn",
    "split",
    "status",
    "trace",
    "utilization",
]

_check_torch_series()

if TYPE_CHECKING:  # which must not see `__getattr__`, or it would accept any name
    from gradwire import autograd, nn, optim, rpc
    from gradwire._checkpoint import load, save
    from gradwire._compat import install
    from gradwire._recovery import recovery
    from gradwire._split import (
        Placement,
        cluster,
        owner,
        pipeline,
        placement,
        spawn,
        split,
        utilization,
    )
    from gradwire.observe import status, trace
else:
    _HOMES = {
        "install": "_compat",
        "recovery": "_recovery",
        **dict.fromkeys(("load", "save"), "_checkpoint"),
        **dict.fromkeys(("status", "trace"), "observe"),
        **dict.fromkeys(("Placement", "cluster", "owner", "pipeline", "placement"), "_split"),
        **dict.fromkeys(("spawn", "split", "utilization"), "_split"),
    }

    def __getattr__(name: str) -> object:
        # The submodules import torch, which the command line should not have to wait for.
        if name in _HOMES:
            return getattr(importlib.import_module(f"gradwire.{_HOMES[name]}"), name)
        if name in __all__:
            return importlib.import_module(f"gradwire.{name}")
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
