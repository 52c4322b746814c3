"""Splitting a model over workers."""

from gradwire._split.moving import owner, split
from gradwire._split.spawning import spawn
from gradwire._split.table import Placement, placement

__all__ = ["Placement", "owner", "placement", "spawn", "split"]
