"""A C++ worker in a Python worker's trace and status."""

import json

import torch
from mixed_jobs import cpp, mixed_job

import gradwire
from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer
from jobs import LIMIT, eventually


@mixed_job()
def test_a_trace_has_the_cpp_workers_functions_backward_and_step(tmp_path):
    weight = cpp("parameter", torch.ones(3))
    optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.1)
    with gradwire.trace(tmp_path / "job.json", LIMIT), autograd.context() as context:
        autograd.backward(context, [cpp("times", torch.ones(3), weight).sum()])
        optimizer.step(context)
    events = json.loads((tmp_path / "job.json").read_text())["traceEvents"]
    (process,) = (event["pid"] for event in events if event.get("args") == {"name": "cpp"})
    there = {event["name"]: event for event in events if event["pid"] == process}
    assert there["times"]["ts"] < there["backward"]["ts"] < there["optimizer step"]["ts"]
    assert there["times"]["flow_in"]


@mixed_job()
def test_status_shows_a_function_that_is_stuck_in_cpp():
    def calls():
        return [(c.caller, c.callee, c.function, c.state) for c in gradwire.status(LIMIT).calls]

    stuck = rpc.rpc_async("cpp", "wait")
    eventually(lambda: calls() == [("w0", "cpp", "wait", "running")], calls)
    cpp("release")
    stuck.wait()
