"""The Python functions that the native module calls. It reads these names once."""

import logging
from typing import Any

import torch

from gradwire._serialization import pickling
from gradwire._serialization.exceptions import (
    as_runtime_error,
    describe_error,
    missing_function,
    rebuild_error,
)
from gradwire._serialization.main_definitions import is_defined_on
from gradwire._serialization.pickling import Reference
from gradwire._torch.ddp import replicated_parameters
from gradwire.rpc._async_handlers import finish_later
from gradwire.rpc._registry import defined_function
from gradwire.rpc._rref import RRef, wrap_handle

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


def dumps(value: object, reader: int | None) -> tuple[bytes, list[torch.Tensor], list[Reference]]:
    """What this and `loads` raise is a RuntimeError too, as it is for a result in PyTorch."""
    try:
        return pickling.dumps(value, reader)
    except RuntimeError:
        raise
    except Exception as error:
        raise as_runtime_error(error) from error.__cause__


def loads(data: bytes, tensors: list[torch.Tensor], rrefs: list[Reference]) -> Any:
    try:
        return pickling.loads(data, tensors, rrefs)
    except RuntimeError:
        raise
    except Exception as error:
        raise as_runtime_error(error) from error.__cause__


def warn(message: str) -> None:
    logging.getLogger("gradwire").warning("%s", message)


def inform(message: str) -> None:
    logging.getLogger("gradwire").info("%s", message)
