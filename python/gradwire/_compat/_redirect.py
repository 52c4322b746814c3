"""Puts gradwire in the place of PyTorch's modules, once torch has been imported."""

import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

import torch

from gradwire._compat import autograd, futures, optimizer, remote_module, rpc
from gradwire._compat._importing import Redirector

_RPC = "torch.distributed.rpc"
_EXTENSION = "torch._C._distributed_rpc"

_ALIASES: dict[str, ModuleType] = {
    _RPC: rpc,
    f"{_RPC}.api": rpc.api,
    f"{_RPC}.backend_registry": rpc.backend_registry,
    f"{_RPC}.constants": rpc.constants,
    f"{_RPC}.functions": rpc.functions,
    f"{_RPC}.internal": rpc.internal,
    f"{_RPC}.options": rpc.options,
    f"{_RPC}.rref_proxy": rpc.rref_proxy,
    "torch.distributed.autograd": autograd,
    "torch.distributed.optim.optimizer": optimizer,
    "torch.distributed.nn.api.remote_module": remote_module,
}

# These packages hold more than RPC, and are slow to import, so they are completed on first use.
_ADDITIONS: dict[str, dict[str, object]] = {
    "torch.distributed.optim": {
        "DistributedOptimizer": optimizer.DistributedOptimizer,
        "optimizer": optimizer,
    },
    "torch.distributed.nn": {"RemoteModule": remote_module.RemoteModule},
    "torch.distributed.nn.api": {"remote_module": remote_module},
}

_IN_EXTENSION = (
    "PyRRef",
    "RpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_set_rpc_timeout",
    "get_rpc_timeout",
)


def redirect() -> None:
    extension = sys.modules.get(_EXTENSION) or ModuleType(_EXTENSION)
    if getattr(extension, "_is_current_rpc_agent_set", lambda: False)():
        raise RuntimeError("call gradwire.install() before init_rpc: PyTorch's RPC is running")
    replacements = {id(old): (old, new) for old, new in _replacements()}

    for name in [name for name in sys.modules if name.startswith(f"{_RPC}.")]:
        del sys.modules[name]
    sys.meta_path.insert(0, Redirector(_ALIASES, _ADDITIONS))
    for name, module in _ALIASES.items():
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            sys.modules[name] = module
            setattr(sys.modules[parent], child, module)
    for name, additions in _ADDITIONS.items():
        if name in sys.modules:
            vars(sys.modules[name]).update(additions)

    vars(extension).update({name: getattr(rpc, name) for name in _IN_EXTENSION})
    sys.modules[_EXTENSION] = vars(torch._C)["_distributed_rpc"] = extension

    _replace_globals(replacements)
    # On a torch without RPC, DDP has concluded that no output can be a reference.
    ddp = importlib.import_module("torch.nn.parallel.distributed")
    vars(ddp).update(RPC_AVAILABLE=True, RRef=rpc.RRef)


def _replacements() -> Iterator[tuple[object, object]]:
    """Each module, class and function of PyTorch's that is loaded, with what replaces it."""
    yield torch.futures.wait_all, futures.wait_all
    for name, new in _ALIASES.items():
        if (old := sys.modules.get(name)) is None:
            continue
        yield old, new
        for attribute, value in vars(old).items():
            replacement = getattr(new, attribute, None)
            if _is_ours(replacement):
                yield value, replacement


def _is_ours(value: object) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith("gradwire")


def _replace_globals(replacements: dict[int, tuple[object, object]]) -> None:
    """Repairs what `from torch.distributed.rpc import ...` has already copied into any module."""
    # TorchScript casts to the C++ class whatever it finds to be a PyRRef.
    spared = sys.modules.get("torch._jit_internal"), "PyRRef"
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
        for name, value in list(namespace.items()):
            if id(value) in replacements and (module, name) != spared:
                namespace[name] = replacements[id(value)][1]
