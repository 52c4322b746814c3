"""A module that lives on another worker."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from gradwire._calls import remote, rpc_async, rpc_sync
from gradwire._future import Future
from gradwire._rref import RRef
from gradwire._worker import worker

__all__ = ["RemoteModule"]

M = TypeVar("M", bound="RemoteModule")

_SENDABLE = ("cpu", "meta")
_NOT_PICKLABLE = (
    "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when using RPC"
)


class RemoteModule(torch.nn.Module):
    """Builds `module_cls(*args, **kwargs)` on a worker, and runs its forward there.

    `remote_device` is "NAME", "NAME/DEVICE" or "rank:N/DEVICE"; the device defaults to the CPU.
    The constructor does not wait, so an error in building the module is raised by its first use.
    Sent in a call, it arrives as another handle on the same module.
    """

    on: str | int
    device: str
    module_rref: RRef[torch.nn.Module]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parse(remote_device)
        recipe = (module_cls, tuple(args or ()), dict(kwargs or {}), self.device)
        self.module_rref = remote(self.on, _build, recipe)

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: RRef[torch.nn.Module]
    ) -> "RemoteModule":
        """A handle on a module that exists already. It runs on the reference's owner."""
        if not isinstance(module_rref, RRef):
            raise TypeError(f"expected an RRef to a module, not a {type(module_rref).__name__}")
        return _assemble(RemoteModule, *_parse(remote_device), module_rref, True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.device in _SENDABLE:
            return self.module_rref.rpc_sync().__call__(*args, **kwargs)
        return rpc_sync(self._owner(), _forward, (self.module_rref, self.device, args, kwargs))

    def forward_async(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self.device in _SENDABLE:
            future: Future[Any] = self.module_rref.rpc_async().__call__(*args, **kwargs)
            return future
        return rpc_async(self._owner(), _forward, (self.module_rref, self.device, args, kwargs))

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        return self.module_rref

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """References to the module's parameters, as `DistributedOptimizer` takes them."""
        return list(rpc_sync(self._owner(), _parameter_rrefs, (self.module_rref, recurse)))

    def train(self: M, mode: bool = True) -> M:
        rpc_sync(self._owner(), _train, (self.module_rref, mode))
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{self._owner()}/{self.device}"

    # Inherited, these would skip the remote tensors without a word.

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        if recurse:  # DDP asks each module of a tree for its own parameters
            _refuse("parameters", "Please use ``remote_parameters`` instead.")
        return super().parameters(recurse)

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("state_dict")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("load_state_dict")

    def _apply(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("to")

    def apply(self, fn: object) -> NoReturn:
        _refuse("apply")

    def requires_grad_(self, requires_grad: bool = True) -> NoReturn:
        _refuse("requires_grad_")

    def zero_grad(self, set_to_none: bool = True) -> NoReturn:
        _refuse("zero_grad")

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise RuntimeError("cannot copy a RemoteModule: both copies would share one module")

    def __reduce__(self) -> tuple[Any, ...]:
        rref = _ModuleRRef.like(self.module_rref)
        return _assemble, (type(self), self.on, self.device, rref, self.training)

    def _owner(self) -> str:
        return self.module_rref.owner_name()


class _ModuleRRef(RRef[torch.nn.Module]):
    """Travels in a call as any reference does, and tells other picklers whose it is."""

    @staticmethod
    def like(rref: RRef[torch.nn.Module]) -> "_ModuleRRef":
        twin = object.__new__(_ModuleRRef)
        twin._handle = rref._handle
        return twin

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(_NOT_PICKLABLE)


def _assemble(
    kind: type[M], on: str | int, device: str, rref: RRef[torch.nn.Module], training: bool
) -> M:
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    module.on, module.device, module.module_rref, module.training = on, device, rref, training
    return module


def _parse(remote_device: str) -> tuple[str | int, str]:
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device must be a string, not {remote_device!r}")
    place, slash, device = remote_device.partition("/")
    if not place or "/" in device or (slash and not device):
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. "
            "Write it as NAME, NAME/DEVICE or rank:N/DEVICE"
        )
    prefix, _, rank = place.partition(":")
    on = int(rank) if prefix == "rank" and rank.isdecimal() else place
    worker().find(on)
    return on, str(torch.device(device or "cpu"))


def _refuse(
    method: str, advice: str = "Use it on the owner, through get_module_rref()."
) -> NoReturn:
    raise ValueError(f"Method ``{method}`` not supported for RemoteModule. {advice}")


def _build(
    factory: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], device: str
) -> torch.nn.Module:
    module = factory(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but got {type(module)}"
        )
    # A module made of RemoteModules has no tensors here to move, and would refuse.
    tensors = (*module.parameters(), *module.buffers())
    return module.to(device) if any(t.device != torch.device(device) for t in tensors) else module


def _forward(
    rref: RRef[torch.nn.Module], device: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    module = rref.local_value()
    # Tensors on an accelerator cannot travel.
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, module(*args, **kwargs))


def _parameter_rrefs(rref: RRef[torch.nn.Module], recurse: bool) -> list[RRef[torch.nn.Parameter]]:
    return [RRef(parameter) for parameter in rref.local_value().parameters(recurse)]


def _train(rref: RRef[torch.nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)
