"""Splitting a model over workers."""

from gradwire._split.busy_shares import utilization
from gradwire._split.clusters import cluster
from gradwire._split.moving import owner, split
from gradwire._split.pipelining import pipeline
from gradwire._split.spawning import spawn
from gradwire._split.table import Placement, placement

__all__ = [
    "Placement",
    "cluster",
    "owner",
    "pipeline",
    "placement",
    "spawn",
    "split",
    "utilization",
]
