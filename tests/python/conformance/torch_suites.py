"""Runs tests that ship inside the installed torch, on gradwire.

`python torch_suites.py` reads one name from each line of its input, and answers each with a line of
JSON: {"skip": reason}, {"failure": text} or {}. It is a process of its own because it installs
gradwire into torch and turns TorchScript off, and one process because loading the suites is slow.
"""

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
import traceback
import types
import unittest
import warnings
from multiprocessing import connection, get_context
from pathlib import Path

import gradwire

# Only a hang takes this long.
LIMIT = 120

MODULE_OF_SUITE = {
    "DdpComparisonTest": "ddp_under_dist_autograd_test",
    "DdpUnderDistAutogradTest": "ddp_under_dist_autograd_test",
    "DistAutogradTest": "rpc.dist_autograd_test",
    "DistOptimizerTest": "rpc.dist_optimizer_test",
    "ParameterServerTest": "rpc.examples.parameter_server_test",
    "ReinforcementLearningRpcTest": "rpc.examples.reinforcement_learning_rpc_test",
    "RemoteModuleTest": "nn.api.remote_module_test",
    "RpcTest": "rpc.rpc_test",
    "TensorPipeAgentDistAutogradTest": "rpc.dist_autograd_test",
    "TensorPipeAgentRpcTest": "rpc.rpc_test",
    "ThreeWorkersRemoteModuleTest": "nn.api.remote_module_test",
}


class Backend:
    """What PyTorch's suites ask of the agent under test."""

    @property
    def rpc_backend(self):
        return gradwire.rpc.BackendType.TENSORPIPE

    @property
    def rpc_backend_options(self):
        return gradwire.rpc.TensorPipeRpcBackendOptions(init_method=self.init_method)

    def get_timeout_error_regex(self):
        return "RPC ran for more than"

    def get_shutdown_error_regex(self):
        return r"worker\d"

    @contextlib.contextmanager
    def assertWarnsRegex(self, category, pattern):
        """Where torch 2.16 says that its RPC is deprecated, gradwire must not."""
        if "rpc is deprecated" in pattern:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", f".*{pattern}", category)
                yield
        else:
            with super().assertWarnsRegex(category, pattern) as caught:
                yield caught


def supply_unused_imports():
    """The suites import internals of PyTorch's agent, for tests that are not on the list."""

    def supply(module, names):
        vars(importlib.import_module(f"torch.distributed.{module}")).update(
            dict.fromkeys(names.split())
        )

    supply("rpc", "_get_debug_info _rref_context_get_debug_info")
    supply("rpc.api", "_thread_local_var _use_rpc_pickler _wait_all")
    supply("rpc.internal", "_build_rpc_profiling_key _internal_rpc_pickler")
    supply("nn.api.remote_module", "_REMOTE_MODULE_PICKLED_ATTRIBUTES _RemoteModule")
    if importlib.util.find_spec("expecttest") is None:
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        vars(sys.modules["expecttest"]).update(TestCase=unittest.TestCase, ACCEPT=False)


def find_suite(name):
    """The suite as a test case, or None if this torch does not have it."""
    if name not in globals():
        path = f"torch.testing._internal.distributed.{MODULE_OF_SUITE[name]}"
        try:
            suite = getattr(importlib.import_module(path), name, None)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise
            suite = None
        case = importlib.import_module("torch.testing._internal.common_utils").TestCase
        # A global, because some tests send their own methods, which pickle finds by name.
        globals()[name] = suite and type(name, (Backend, suite, case), {"__module__": __name__})
    return globals()[name]


def run_rank(test, method, rank, folder):
    with open(folder / f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    test.rank = rank
    test.file_name = str(folder / "store")
    getattr(test, method)()


def run_ranks(test, method, folder):
    """Returns what went wrong, if anything did."""
    ranks = [
        get_context("fork").Process(target=run_rank, args=(test, method, rank, folder))
        for rank in range(test.world_size)
    ]
    for process in ranks:
        process.start()
    running = {process.sentinel: process for process in ranks}
    try:
        while running:
            ended = connection.wait(list(running), LIMIT)
            if not ended:
                return f"no rank ended within {LIMIT} s"
            for process in map(running.pop, ended):
                process.join()
                if process.exitcode:
                    return f"rank {ranks.index(process)} ended with {process.exitcode}"
    finally:
        for process in running.values():
            process.kill()
            process.join()


def answer(name):
    suite_name, method = name.split(".")
    suite = find_suite(suite_name)
    if not hasattr(suite, method):
        return {"skip": f"the installed torch has no {name}"}
    with tempfile.TemporaryDirectory() as folder:
        if (problem := run_ranks(suite(method), method, Path(folder))) is None:
            return {}
        logs = sorted(Path(folder).glob("*.log"))
        output = [f"--- {log.stem}\n{log.read_text(errors='replace')}" for log in logs]
        return {"failure": "\n".join([problem, *output])}


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # With TorchScript off, the suites' scripted functions are plain Python.
    os.environ.update(PYTORCH_JIT="0", PYTORCH_PRINT_REPRO_ON_FAILURE="0")
    gradwire.install()
    supply_unused_imports()
    for line in sys.stdin:
        try:
            result = answer(line.strip())
        except Exception:
            result = {"failure": traceback.format_exc()}
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()
