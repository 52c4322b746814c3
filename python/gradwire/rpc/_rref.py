"""Remote references."""

import copy
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, cast

import torch

from gradwire._extension import native
from gradwire._serialization.pickling import Reference
from gradwire._worker import WorkerInfo, worker
from gradwire.rpc._contexts import checked_id, outside_context
from gradwire.rpc._future import Future

T = TypeVar("T", covariant=True)

DEFAULT_TIMEOUT = -1.0

# One `copy.deepcopy` has a memo on each worker that it reaches. This key, in each of them, leads to
# the others by their worker's name.
_OTHER_MEMOS = "gradwire.memos"
_Memos = dict[str, "RRef[dict[Any, Any]]"]


class RRef(Reference, Generic[T]):
    """A reference to a value on some worker, its owner.

    It can be sent to any worker, also before the value exists. The value is freed with its last
    reference anywhere.
    """

    __module__ = "gradwire.rpc"

    _handle: native.Handle
    _type: "Future[type[T]] | None" = None

    def __init__(self, value: T, type_hint: object = None) -> None:
        """A reference to `value`, which this worker owns. `type_hint` is ignored."""
        try:
            here = worker()
        except RuntimeError as error:
            raise RuntimeError(
                f"Current RPC agent is not set! Did you initialize the RPC framework? {error}"
            ) from None
        self._handle = here.make_handle(value)

    def is_owner(self) -> bool:
        return self._handle.is_owner()

    def owner(self) -> WorkerInfo:
        return WorkerInfo(*self._handle.owner())

    def owner_name(self) -> str:
        return self._handle.owner()[0]

    def confirmed_by_owner(self) -> bool:
        """Whether the owner knows that this worker holds the reference."""
        return self._handle.is_confirmed()

    def local_value(self) -> T:
        """On the owner: the value itself. Waits until it exists."""
        return cast(T, self._handle.local_value())

    def to_here(self, timeout: float = DEFAULT_TIMEOUT) -> T:
        """A copy of the value, or on the owner the value itself. Waits until it exists.

        Inside an autograd context, gradients flow back to the owner's tensors.
        """
        return cast(T, self._handle.to_here(timeout))

    def rpc_sync(self, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """`rref.rpc_sync().method(...)` runs the method on the owner and returns its result."""
        return _Proxy(self, self._handle.worker().call, timeout)

    def rpc_async(self, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """`rref.rpc_async().method(...)` returns a future for the result, without waiting."""
        return _Proxy(self, self._call_async, timeout)

    def remote(self, timeout: float = DEFAULT_TIMEOUT) -> Any:
        """`rref.remote().method(...)` returns a reference to the result, without waiting."""
        return _Proxy(self, self._call_remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, a scalar tensor, on its owner.

        Gradients go to the given context. The owner may give none, and they go to `.grad`.
        """
        context = None if dist_autograd_ctx_id == -1 else checked_id(dist_autograd_ctx_id)
        retain = bool(retain_graph)
        if self.is_owner():
            _backward_from(self, context, retain)
            return
        if context is None:
            raise RuntimeError("User RRefs require 'dist_autograd_ctx_id' to be specified")
        here = self._handle.worker()
        with outside_context():
            # The call brings the context, in case the owner has not seen it yet.
            here.attach_context(context)  # raises if it does not live here
            # A function by name would refuse the subclasses that only Python can read.
            if here.call(self, "gradwire.language", (), None, None) == "python":
                here.call(self, _backward_from, (self, context, retain), None, None)
            else:
                here.call(self, "gradwire.backward", (self, retain), None, None)

    def _get_type(self, timeout: float = DEFAULT_TIMEOUT, blocking: bool = True) -> Any:
        """The type of the value, or a future for it."""
        future = self._type
        if future is None:
            future = self._call_async(self, _type_of, (self,), None, timeout)
            future.add_done_callback(self._remember_type)
        return future.wait() if blocking else future

    def _get_future(self) -> Future[None]:
        """Done when the value that this worker asked for exists."""
        future: Future[None] = Future()
        if (completion := self._handle.watch_creation(future)) is not None:
            future._completion = completion
            return future
        return self._call_async(self, _type_of, (self,), None, 0).then(_nothing)

    def _remember_type(self, future: "Future[type[T]]") -> None:
        try:
            future.value()
        except Exception:
            return  # the next attempt may have more time
        self._type = future

    def _call_async(self, *call: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future._completion = self._handle.worker().call_async(*call, future)  # type: ignore[call-arg]
        return future

    def _call_remote(self, *call: Any) -> "RRef[Any]":
        return wrap_handle(self._handle.worker().remote(*call))

    def __repr__(self) -> str:
        kind = "OwnerRRef" if self.is_owner() else "UserRRef"
        return f"{kind}(id={self._handle.id()}, owner={self.owner_name()})"

    def __copy__(self) -> "RRef[T]":
        return self

    def __deepcopy__(self, memo: dict[Any, Any]) -> "RRef[T]":
        """A reference to a deep copy of the value, on the same owner."""
        if self.is_owner():
            return RRef(_copy_of_value(self, memo))
        here = self._handle.worker()
        name = here.identity()[0]
        memos: _Memos = memo.get(_OTHER_MEMOS, {}) | {name: RRef(memo)}
        with outside_context():
            duplicate, memos = here.call(self, _copy_on_owner, (self, memos), None, None)
        del memos[name]  # a memo that held a reference to itself would never be freed
        memo[_OTHER_MEMOS] = memos
        return cast("RRef[T]", duplicate)

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "Can not pickle rref in python pickler: a reference can only be sent in a call"
        )


def wrap_handle(handle: native.Handle) -> RRef[Any]:
    rref: RRef[Any] = object.__new__(RRef)
    rref._handle = handle
    return rref


class _Proxy:
    """A proxy for the value of a reference. The owner looks methods up, so this never waits."""

    __slots__ = ("__rref", "__send", "__timeout")

    def __init__(self, rref: RRef[Any], send: Callable[..., Any], timeout: float) -> None:
        self.__rref = rref
        self.__send = send
        self.__timeout = timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        rref, send, timeout = self.__rref, self.__send, self.__timeout
        return lambda *args, **kwargs: send(rref, (rref, name), args, kwargs, timeout)


def _type_of(rref: RRef[T]) -> type[T]:
    return type(rref.local_value())


def _copy_of_value(rref: RRef[T], memo: dict[Any, Any]) -> T:
    value = rref.local_value()
    try:
        return copy.deepcopy(value, memo)
    except TypeError as error:
        raise RuntimeError(
            f"cannot deep-copy the {type(value).__name__} that an RRef refers to: {error}. To "
            "skip the copy, put the reference in the memo: deepcopy(x, {id(rref): rref})"
        ) from error


def _copy_on_owner(rref: RRef[T], memos: _Memos) -> tuple[RRef[T], _Memos]:
    """Takes and returns the memos of all workers, so that ties and cycles among them are kept."""
    native.hold_parameters()  # so that another trainer's step does not land in half of the copy
    name = rref.owner_name()
    own = memos.pop(name, None) or RRef({})
    memo = own.local_value()
    before = memo.get(_OTHER_MEMOS, {})
    memo[_OTHER_MEMOS] = memos
    try:
        return RRef(_copy_of_value(rref, memo)), memo[_OTHER_MEMOS] | {name: own}
    finally:
        memo[_OTHER_MEMOS] = before  # memos that held each other would never be freed


def _nothing(future: Future[Any]) -> None:
    future.value()


def _backward_from(rref: RRef[Any], context: int | None, retain_graph: bool) -> None:
    root = rref.local_value()
    if not isinstance(root, torch.Tensor):
        raise RuntimeError(
            f"RRef should contain a tensor for .backward(), not {type(root).__name__}"
        )
    if context is None:
        torch.autograd.backward(root, retain_graph=retain_graph)
    else:
        worker().backward(context, [root], [], retain_graph, False)
