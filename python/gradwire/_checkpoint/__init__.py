"""Checkpoints in shards, which each owner reads and writes itself."""

from gradwire._checkpoint.loading import load
from gradwire._checkpoint.saving import save

__all__ = ["load", "save"]
