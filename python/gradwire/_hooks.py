"""What the native module calls in Python. It reads these names once, from this module."""

import logging
from typing import Any

import torch

from gradwire import _pickling
from gradwire._deferred import finish_later
from gradwire._errors import as_runtime_error, describe_error, missing_function, rebuild_error
from gradwire._main_definitions import is_defined_on
from gradwire._named import defined_function
from gradwire._rref import RRef, wrap_handle

__all__ = [
    "RRef",
    "as_runtime_error",
    "defined_function",
    "describe_error",
    "dumps",
    "finish_later",
    "inform",
    "is_defined_on",
    "loads",
    "missing_function",
    "rebuild_error",
    "replicated_parameters",
    "warn",
    "wrap_handle",
]


def dumps(value: object, reader: int | None) -> tuple[bytes, list[torch.Tensor], list[RRef[Any]]]:
    """What this and `loads` raise is a RuntimeError too, as it is for a result in PyTorch."""
    try:
        return _pickling.dumps(value, reader)
    except RuntimeError:
        raise
    except Exception as error:
        raise as_runtime_error(error) from error.__cause__


def loads(data: bytes, tensors: list[torch.Tensor], rrefs: list[RRef[Any]]) -> Any:
    try:
        return _pickling.loads(data, tensors, rrefs)
    except RuntimeError:
        raise
    except Exception as error:
        raise as_runtime_error(error) from error.__cause__


def replicated_parameters(sink: Any) -> list[torch.Tensor]:
    """The parameters that DDP may write, given the node that it puts behind its outputs."""
    module = sink.ddp_weakref()
    return [] if module is None else [p for p in module._module_parameters if p.requires_grad]


def warn(message: str) -> None:
    logging.getLogger("gradwire").warning("%s", message)


def inform(message: str) -> None:
    logging.getLogger("gradwire").info("%s", message)
