"""A module that lives on another worker."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch

from gradwire import _worker
from gradwire._extension import native
from gradwire._torch.modules import Convert, Problems, State
from gradwire._torch.trees import tensors_in
from gradwire._worker import worker
from gradwire.nn import _checkpoints, _placement
from gradwire.nn._building import build_ordered
from gradwire.nn._forward import Arguments, ForwardCall
from gradwire.nn._tree import ModuleHandle, extend_module_methods, find_parameters
from gradwire.nn._untrained import watch_optimizers
from gradwire.rpc._future import Future
from gradwire.rpc._rref import DEFAULT_TIMEOUT, RRef

M = TypeVar("M", bound="RemoteModule")

_HANDLE_FIELDS = {"on", "device", "module_rref", *vars(torch.nn.Module())} - {"training"}
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_REPR_TIMEOUT = 5
_NOT_PICKLABLE = (
    "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when using RPC"
)


def parameter_rrefs(module: torch.nn.Module) -> list[RRef[torch.nn.Parameter]]:
    """References to what `parameters()` would give if the whole tree were local, in that order."""
    return [rref for _, rref in named_parameter_rrefs(module)]


def named_parameter_rrefs(module: torch.nn.Module) -> list[tuple[str, RRef[torch.nn.Parameter]]]:
    """The same for `named_parameters()`."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected an nn.Module, not a {type(module).__name__}")
    return list(find_parameters(module).values())


class RemoteModule(ModuleHandle):
    """A handle on `module_cls(*args, **kwargs)`, built on a worker, for use in a module tree here.

    `remote_device` is "NAME", "NAME/DEVICE" or "rank:N/DEVICE"; the device defaults to the CPU.
    The constructor does not wait, so an error in building the module is raised by its first use.
    Sent in a call, it arrives as another handle on the same module.

    `parameters()`, `buffers()` and `modules()` give only what is local; see `parameter_rrefs`.
    """

    __module__ = "gradwire.nn"

    on: str | int
    device: str

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        extend_module_methods()
        watch_optimizers()
        self.on, self.device = _parse(remote_device)
        arguments = (module_cls, tuple(args or ()), dict(kwargs or {}), self.device)
        self.module_rref = build_ordered(worker().find(self.on)[0], *arguments)

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: RRef[torch.nn.Module]
    ) -> "RemoteModule":
        """A handle on a module that exists already. It runs on the reference's owner."""
        if not isinstance(module_rref, RRef):
            raise TypeError(f"expected an RRef to a module, not a {type(module_rref).__name__}")
        return _assemble(RemoteModule, *_parse(remote_device), module_rref, True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on its owner, in this thread's grad, inference and autocast modes.

        The call is recorded for backward, with or without a context. What the module changes in
        its arguments is changed in these too.
        """
        return worker().recorded(self._run, (args, kwargs))

    def forward_async(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `forward`, and like it without the hooks of this handle, but returns at once."""
        call, reply = worker().recorded(self._start, (args, kwargs))
        future: Future[Any] = reply.then(call.finish)
        return future

    def _run(self, arguments: Arguments) -> Any:
        return ForwardCall(self.module_rref, self.device, self._mapped_devices(), arguments).run()

    def _start(self, arguments: Arguments) -> tuple[ForwardCall, Future[Any]]:
        call = ForwardCall(self.module_rref, self.device, self._mapped_devices(), arguments)
        return call, call.start()

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        return self.module_rref

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """References to the module's parameters, as `DistributedOptimizer` takes them."""
        return [rref for _, rref in find_parameters(self, recurse=recurse).values()]

    def train(self: M, mode: bool = True) -> M:
        self._on_owner(_train, mode)
        return super().train(mode)

    def apply(self: M, fn: Callable[[torch.nn.Module], None]) -> M:
        """Runs a copy of `fn` over the module on its owner, and then `fn` on this handle."""
        self._on_owner(_apply_function, fn)
        return super().apply(fn)

    def extra_repr(self) -> str:
        try:
            place, module = (
                self.module_rref.owner_name(),
                self._on_owner(_repr, timeout=_REPR_TIMEOUT),
            )
        except Exception as error:  # a debugger or a log must be able to show a broken model
            return f"{self.on}/{self.device}: <{type(error).__name__}>"
        return f"{place}/{self.device}: {module}"

    def _mapped_devices(self) -> list[str] | None:
        maps = _worker.mapped_devices
        return maps.get(self.module_rref.owner_name()) if maps else None

    def _convert_remote(self, function: Convert, recurse: bool) -> None:
        self.device = self._on_owner(_placement.convert, self.device, function, recurse)

    def _save_remote(self, prefix: str) -> tuple[State, State]:
        state, metadata = self._on_owner(_checkpoints.save, prefix)
        return state, metadata

    def _load_remote(
        self, prefix: str, state: State, metadata: State | None, assign: bool
    ) -> Problems:
        cpu_state = _checkpoints.to_cpu_state(state)

        def load() -> Problems:
            (missing, unexpected, errors), self.device = self._on_owner(
                _checkpoints.load, self.device, prefix, cpu_state, metadata, assign
            )
            return missing, unexpected, errors

        if (postponed := _checkpoints.postponed_loads.get()) is None:
            return load()
        postponed.append(load)
        return [], [], []

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets the attribute on the module too, unless it is the handle's or a subclass's own."""
        setter = _caller_of("__setattr__")
        if isinstance(value, (torch.nn.Module, torch.nn.Parameter, torch.nn.Buffer)):
            self._check_local_member(name, value, setter)
        elif self._is_module_attribute(name, setter):
            self._set_on_owner(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        is_remote = self._is_module_attribute(name, _caller_of("__delattr__"))
        deleted = is_remote and self._on_owner(_delete_attribute, name)
        if not deleted or hasattr(self, name):
            super().__delattr__(name)

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        self._check_local_member(name, module, _caller_of("add_module", "register_module"))
        super().add_module(name, module)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        self._check_local_member(name, param, _caller_of("register_parameter"))
        super().register_parameter(name, param)

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        self._check_local_member(name, tensor, _caller_of("register_buffer"))
        super().register_buffer(name, tensor, persistent)

    def _is_module_attribute(self, name: str, setter: FrameType) -> bool:
        is_built = "module_rref" in vars(self)
        is_own = name in _HANDLE_FIELDS or hasattr(type(self), name)
        return is_built and not is_own and setter.f_locals.get("self") is not self

    def _check_local_member(self, name: str, member: object, setter: FrameType) -> None:
        """A new submodule, parameter or buffer stays on the handle, where `forward` ignores it."""
        if not self._is_module_attribute(name, setter):
            return
        if self._on_owner(_would_use, name, isinstance(member, torch.nn.Module)):
            raise AttributeError(
                f"cannot assign a {type(member).__name__} to '{name}' of a RemoteModule: the "
                "module on the owner would get a copy, no longer tied to the original. "
                "Assign it on the owner, through get_module_rref(), or use load_state_dict"
            )

    def _set_on_owner(self, name: str, value: object) -> None:
        # Libraries tag modules with private names, and with values that cannot be sent.
        if name.startswith("_") and not self._on_owner(_would_use, name, False):
            return
        is_recording = native.current_context() and torch.is_grad_enabled()
        if not is_recording and any(tensor.requires_grad for tensor in tensors_in(value)):
            raise AttributeError(
                f"cannot assign a tensor that requires grad to '{name}' of a RemoteModule while no "
                "autograd context records: no gradient would come back from the owner's copy. "
                "Assign it inside the context, or detach it"
            )
        rref = self.module_rref
        worker().call(rref, _set_attribute, (rref, name, value), None, DEFAULT_TIMEOUT)

    def __deepcopy__(self: M, memo: dict[Any, Any]) -> M:
        """Copying the reference copies the module on its owner, and keeps tied weights tied."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        self._on_owner(_placement.copy_device, duplicate.module_rref)
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        rref = _ModuleRRef.like(self.module_rref)
        return _assemble, (type(self), self.on, self.device, rref, self.training)


class _ModuleRRef(RRef[torch.nn.Module]):
    """An RRef whose pickling error names the RemoteModule that holds it."""

    @staticmethod
    def like(rref: RRef[torch.nn.Module]) -> "_ModuleRRef":
        duplicate = object.__new__(_ModuleRRef)
        duplicate._handle = rref._handle
        return duplicate

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(_NOT_PICKLABLE)


def _assemble(
    kind: type[M], on: str | int, device: str, rref: RRef[torch.nn.Module], training: bool
) -> M:
    extend_module_methods()
    watch_optimizers()
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(on=on, device=device, module_rref=rref, training=training)
    return module


def _caller_of(*methods: str) -> FrameType:
    """The frame that called the running method, past the overrides and aliases with these names."""
    frame = sys._getframe(1)
    while frame.f_code.co_name in methods and frame.f_back is not None:
        frame = frame.f_back
    return frame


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


def _train(rref: RRef[torch.nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)


def _apply_function(rref: RRef[torch.nn.Module], fn: Callable[[torch.nn.Module], None]) -> None:
    rref.local_value().apply(fn)


def _repr(rref: RRef[torch.nn.Module]) -> str:
    return repr(rref.local_value())


def _would_use(rref: RRef[torch.nn.Module], name: str, is_submodule: bool) -> bool:
    module = rref.local_value()
    return hasattr(module, name) or (is_submodule and isinstance(module, _CONTAINERS))


def _set_attribute(rref: RRef[torch.nn.Module], name: str, value: object) -> None:
    setattr(rref.local_value(), name, value)


def _delete_attribute(rref: RRef[torch.nn.Module], name: str) -> bool:
    module = rref.local_value()
    if exists := hasattr(module, name):
        delattr(module, name)
    return exists
