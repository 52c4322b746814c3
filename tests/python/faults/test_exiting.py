"""An interpreter that ends without shutdown() neither hangs nor crashes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradwire import WorkerLost, autograd, rpc
from jobs import LIMIT
from worker_process import WAIT_LIMIT, await_nothing_held, shut_down


def keep_w1_busy():
    def run_there(name, *args):
        return getattr(sys.modules["__main__"], name)(*args)

    futures = [rpc.rpc_async("w1", run_there, (name,)) for name in ("sleep", "doze", "compute")]
    with autograd.context() as context:
        leaf = torch.ones(2, requires_grad=True)
        result = rpc.rpc_sync("w1", run_there, ("compute_in_backward", leaf))
        with pytest.raises(WorkerLost, match="'w1'"):
            autograd.backward(context, [result.sum()])
    for future in futures:
        with pytest.raises(WorkerLost, match="'w1'.*it has shut down"):
            future.wait()


def test_exiting_with_handlers_asleep_computing_and_in_a_backward_pass(cluster, tmp_path):
    w0 = cluster.process().begin_join("w0", 0, 2)
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(cluster.port)}
    command = [sys.executable, Path(__file__).with_name("exiting_worker.py")]
    with (tmp_path / "errors").open("w") as errors:
        w1 = subprocess.Popen(command, env=environment, stderr=errors)
    try:
        w0.pipe.poll(LIMIT)  # importing torch can take long
        w0.finish()
        w0.run(keep_w1_busy)
        assert w1.wait(WAIT_LIMIT) == 7, (tmp_path / "errors").read_text()
    finally:
        w1.kill()
        w1.wait()
    assert "Traceback" not in (tmp_path / "errors").read_text()
    await_nothing_held(w0)
    shut_down(w0)
