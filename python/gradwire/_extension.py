"""Imports the native module, after the torch libraries that it needs."""

import torch  # noqa: F401

from gradwire import _native as native

__all__ = ["native"]
