"""Runs a job in fresh processes, on gradwire or on torch.distributed.rpc.

Jobs are written once, against gradwire's names. For torch, those names are bound to torch's
modules inside the new processes, so a job must import them there and not before.
"""

import logging
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import torch

from gradwire._cli.local_job import launch
from gradwire._split.resources import choose_device
from gradwire.rpc._membership import free_loopback_url

T = TypeVar("T")
Transport = Literal["auto", "tcp"]

CALLER, CALLEE = "caller", "callee"


@dataclass(frozen=True)
class Setting:
    backend: str  # "gradwire" or "torch"
    transport: Transport = "auto"
    encrypt: bool = True
    devices: tuple[str, str] | None = None  # CALLER's, and where it is mapped to on CALLEE.
    tensor_devices: tuple[str, ...] = ()  # Where each rank keeps its part of a split model.


def torch_has_rpc() -> bool:
    """Some builds lack all of it, and some only TensorPipe, without which it cannot run."""
    return hasattr(getattr(torch._C, "_distributed_rpc", None), "TensorPipeAgent")


def backends() -> list[str]:
    return ["torch", "gradwire"] if torch_has_rpc() else ["gradwire"]


def name_of(rank: int) -> str:
    return (CALLER, CALLEE)[rank] if rank < 2 else f"worker{rank}"


def run_group(setting: Setting, size: int, job: Callable[[int], T]) -> list[T]:
    """Joins `size` processes and returns the result of `job(rank)` on each."""
    url = free_loopback_url()

    def work(rank: int, folder: Path) -> T:
        options = _options(setting, url, folder)
        if setting.devices and rank == 0:
            options.set_device_map(CALLEE, dict([setting.devices]))
        if setting.tensor_devices:
            choose_device(setting.tensor_devices[rank])
        from gradwire import rpc

        rpc.init_rpc(name_of(rank), rank=rank, world_size=size, rpc_backend_options=options)
        result = job(rank)
        rpc.shutdown()
        return result

    return _results(setting, work, size)


def run_pair(setting: Setting, job: Callable[[], T]) -> T:
    """Joins two processes and returns the result of `job` on CALLER. CALLEE only serves."""
    return cast(T, run_group(setting, 2, lambda rank: job() if rank == 0 else None)[0])


def run_alone(setting: Setting, job: Callable[[], T]) -> T:
    """Returns the result of `job` in a process that has joined nothing."""
    return _results(setting, lambda rank, folder: job(), world_size=1)[0]


def _results(setting: Setting, work: Callable[[int, Path], T], world_size: int) -> list[T]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def worker(rank: int) -> None:
            torch.set_num_threads(1)
            if setting.backend == "torch":
                _bind_gradwire_names_to_torch()
            (folder / f"result{rank}").write_bytes(pickle.dumps(work(rank, folder)))

        launch(worker, world_size)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(world_size)]


def _bind_gradwire_names_to_torch() -> None:
    from torch.distributed import autograd, optim, rpc

    logging.captureWarnings(True)  # Hides the deprecation notices that torch gives in every round.
    package = sys.modules["gradwire"] = types.ModuleType("gradwire")
    for name, module in {"rpc": rpc, "autograd": autograd, "optim": optim}.items():
        setattr(package, name, module)
        sys.modules[f"gradwire.{name}"] = module


def _options(setting: Setting, url: str, folder: Path) -> Any:
    if setting.backend == "gradwire":
        from gradwire.rpc import Options

        return Options(init_method=url, transport=setting.transport, encrypt=setting.encrypt)

    from torch.distributed.rpc.options import TensorPipeRpcBackendOptions

    # Keeps torch on loopback. It meets in a file because its TCP store listens on every interface.
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    tcp = setting.transport == "tcp"
    channels = ["mpt_uv", "basic", *(["cuda_basic"] if setting.devices else [])]
    return TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/store",
        _transports=["uv"] if tcp else None,
        _channels=channels if tcp else None,
    )
