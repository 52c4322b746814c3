"""Replaces `torch.distributed.rpc.rref_proxy`."""

from collections.abc import Callable
from typing import Any

from gradwire.rpc._rref import DEFAULT_TIMEOUT, RRef

__all__ = ["RRefProxy"]


class RRefProxy:
    """A proxy that calls methods of a reference's value by `rpc_sync`, `rpc_async` or `remote`."""

    def __init__(
        self, rref: RRef[Any], rpc_api: Callable[..., Any], timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.rref = rref
        self.rpc_api = rpc_api
        self.rpc_timeout = timeout

    def __getattr__(self, func_name: str) -> Any:
        return getattr(getattr(self.rref, self.rpc_api.__name__)(self.rpc_timeout), func_name)
