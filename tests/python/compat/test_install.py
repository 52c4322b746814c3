"""`gradwire.install()` changes a process for good, so each test has its own."""

import pytest
import torch

from fresh_python import python, write

needs_torchs_rpc = pytest.mark.skipif(
    not hasattr(torch._C, "_rpc_init"), reason="this torch was built without RPC"
)

EVERY_SPELLING = """
import importlib
import pickle
import sys

import torch.distributed.rpc.api
import torch.distributed.autograd as dist_autograd
import torch.distributed.nn.api.remote_module
import torch.distributed.optim.optimizer
import torch.distributed.rpc as rpc
from torch import distributed as dist
from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set
from torch.distributed import autograd, nn, optim
from torch.distributed.nn import RemoteModule, functional
from torch.distributed.optim import DistributedOptimizer, ZeroRedundancyOptimizer
from torch.distributed.rpc import *
from torch.distributed.rpc import api, constants, functions, options
from torch.distributed.rpc.constants import DEFAULT_RPC_TIMEOUT_SEC
from torch.distributed.rpc.functions import async_execution
from torch.nn.parallel import distributed as ddp

ours = gradwire.rpc
assert rpc is dist.rpc is importlib.import_module("torch.distributed.rpc")
assert api is rpc.api is sys.modules["torch.distributed.rpc.api"]
assert rpc_sync is rpc.rpc_sync is api.rpc_sync is ours.rpc_sync
assert RRef is PyRRef is torch._C._distributed_rpc.PyRRef is ddp.RRef is ours.RRef
assert ddp.RPC_AVAILABLE and rpc.is_available() and dist_autograd.is_available()
assert async_execution is functions.async_execution is ours.functions.async_execution
assert options.TensorPipeRpcBackendOptions is ours.TensorPipeRpcBackendOptions
assert pickle.loads(pickle.dumps(BackendType.TENSORPIPE)) is ours.BackendType.TENSORPIPE
assert DEFAULT_RPC_TIMEOUT_SEC == constants.DEFAULT_RPC_TIMEOUT_SEC == 60
assert autograd is dist_autograd is dist.autograd
assert autograd.context is gradwire.autograd.context
assert autograd.backward is gradwire.autograd.backward
assert RemoteModule is nn.api.remote_module.RemoteModule is gradwire.nn.RemoteModule
assert DistributedOptimizer is optim.optimizer.DistributedOptimizer
assert DistributedOptimizer is gradwire.optim.DistributedOptimizer
assert torch.futures.wait_all is gradwire._compat.futures.wait_all
assert not _is_current_rpc_agent_set()

@torch.jit._script.script
def double(x):
    return x * 2

assert double(torch.ones(1)).item() == 2
print("checked")
"""

BEFORE_TORCH = """
import sys
import gradwire
gradwire.install()
gradwire.install()
assert "torch" not in sys.modules
"""

WHILE_GRADWIRE_IMPORTS_TORCH = """
import gradwire
gradwire.install()
import gradwire.optim
"""

AFTER_TORCH = """
import torch.distributed.nn
import torch.distributed.rpc as early_module
from torch.distributed.optim import DistributedOptimizer as EarlyOptimizer
from torch.distributed.rpc import RRef as EarlyRRef, remote as early_remote
import gradwire
gradwire.install()
gradwire.install()
assert early_module.rpc_async is gradwire.rpc.rpc_async
assert EarlyRRef is gradwire.rpc.RRef and early_remote is gradwire.rpc.remote
assert EarlyOptimizer is gradwire.optim.DistributedOptimizer
"""

ON_A_TORCH_WITHOUT_RPC = """
import importlib.machinery
import sys
import torch

GONE = (
    "torch._C._distributed_rpc",
    "torch._C._distributed_autograd",
    "torch.distributed.rpc",
    "torch.distributed.autograd",
    "torch.distributed.optim.optimizer",
    "torch.distributed.nn.api",
)

class WithoutRpc(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name.startswith(GONE) else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutRpc
for name in [name for name in sys.modules if name.startswith(GONE)]:
    del sys.modules[name]
for owner, names in [
    (torch._C, ["_rpc_init", "_dist_autograd_init", "_distributed_rpc", "_distributed_autograd"]),
    (torch.distributed, ["rpc", "autograd"]),
    (torch.nn.parallel.distributed, ["RRef", "RPC_AVAILABLE"]),
]:
    for name in names:
        vars(owner).pop(name, None)

import gradwire
gradwire.install()
"""


@pytest.mark.parametrize(
    "opening",
    [
        "BEFORE_TORCH",
        "WHILE_GRADWIRE_IMPORTS_TORCH",
        pytest.param("AFTER_TORCH", marks=needs_torchs_rpc),
        "ON_A_TORCH_WITHOUT_RPC",
    ],
)
def test_every_spelling_resolves_to_gradwire(tmp_path, opening):
    output, _ = python(write(tmp_path, globals()[opening] + EVERY_SPELLING))
    assert output == "checked\n"


def test_gradwire_leaves_torch_alone_until_installed(tmp_path):
    source = """
        import sys
        import gradwire.nn, gradwire.optim, gradwire.rpc
        from gradwire.rpc import BackendType, TensorPipeRpcBackendOptions
        assert "gradwire._compat" not in sys.modules
        theirs = sys.modules.get("torch.distributed.rpc")
        print(getattr(theirs, "RRef", None) is gradwire.rpc.RRef)
    """
    assert python(write(tmp_path, source)) == ("False\n", "")


@needs_torchs_rpc
def test_every_public_name_of_the_replaced_modules_exists(tmp_path):
    source = """
        import importlib, sys, types
        import torch.distributed.nn, torch.distributed.optim

        HOMES = (
            "torch.distributed.rpc",
            "torch.distributed.autograd",
            "torch.distributed.optim.optimizer",
            "torch.distributed.nn.api.remote_module",
            "torch._C._distributed_rpc",
            "torch._C._distributed_autograd",
        )

        def is_public(name, value, module):
            if name.startswith("_"):
                return False
            if name.isupper():
                return len(name) > 1 and module.__name__.endswith("constants")
            if not callable(value) or not hasattr(value, "__name__"):
                return False
            home = str(getattr(value, "__module__", ""))
            # A package offers what it gathers, and a module what it defines.
            return home.startswith(HOMES if hasattr(module, "__path__") else module.__name__)

        theirs = {
            name: (
                set(getattr(module, "__all__", ())),
                {key for key, value in vars(module).items() if is_public(key, value, module)},
            )
            for name, module in sys.modules.items()
            if name.startswith(HOMES[:4])
        }
        assert "DistAutogradContext" in theirs["torch.distributed.autograd"][1]

        import gradwire
        gradwire.install()
        for name, (exported, others) in theirs.items():
            if exported or others:
                starred = {}
                exec(f"from {name} import *", starred)
                ours = importlib.import_module(name)
                assert ours.__name__.startswith("gradwire"), name
                for missing in (exported - starred.keys()) | (others - set(dir(ours))):
                    print(name, missing)
    """
    assert python(write(tmp_path, source))[0] == ""


@needs_torchs_rpc
def test_it_refuses_once_pytorchs_rpc_is_running(tmp_path):
    source = """
        import torch, gradwire
        torch._C._distributed_rpc._is_current_rpc_agent_set = lambda: True
        gradwire.install()
    """
    assert "install() before init_rpc" in python(write(tmp_path, source), status=1)[1]
