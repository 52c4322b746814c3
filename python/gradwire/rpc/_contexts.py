"""Which autograd context a thread is in."""

import numbers

from gradwire._extension import native


def outside_context() -> native.ContextSwitch:
    """Leaves the context for a block, so that tensors sent in the block are not recorded."""
    return native.ContextSwitch()


def checked_id(context_id: int) -> int:
    if not isinstance(context_id, numbers.Integral):
        raise TypeError(f"incompatible function arguments: {context_id!r} is not a context id")
    if not 0 <= context_id < 2**63:
        raise RuntimeError(f"Could not find autograd context with id: {context_id}")
    return int(context_id)
