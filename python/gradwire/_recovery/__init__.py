"""Training that outlives a lost worker."""

from gradwire._recovery.replaying import recovery

__all__ = ["recovery"]
