"""Imports the native module, after the torch libraries that it needs."""

import torch  # noqa: F401

from gradwire import _native as native
from gradwire._torch_series import other_build_error

__all__ = ["native"]

if not native.shares_types_with_torch():
    raise other_build_error()
