"""Calls in torch.profiler."""

import json

import torch
from observed import ODD_NAME, named

from gradwire import rpc
from jobs import job


def profile():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


def ranges(profiled):
    return [event for event in profiled.events() if "#" in event.name]


@job()
def test_each_kind_of_call_appears_with_its_function_and_workers(tmp_path):
    rpc.rpc_sync("w1", min, (1, 2))
    with profile() as profiled:
        with torch.profiler.record_function("step"):
            rpc.rpc_sync("w1", abs, (1,))
        reference = rpc.remote("w1", str, ("a",))
        reference.to_here()
        reference.rpc_sync().upper()
        rpc.rpc_sync("w1", named(ODD_NAME, abs), (1,))
        rpc.rpc_async("w1", len, ("a",)).wait()
        future = rpc.rpc_async("w1", max, (1, 2))
    future.wait()  # it outlives the profiler

    found = ranges(profiled)
    odd = found.pop(4)
    assert [event.name for event in found] == [
        "rpc_sync#builtins:abs(w0 -> w1)",
        "remote#builtins:str(w0 -> w1)",
        "rpc_sync#to_here(w0 -> w1)",
        "rpc_sync#upper(w0 -> w1)",
        "rpc_async#builtins:len(w0 -> w1)",
        "wait#builtins:len(w0 -> w1)",
        "rpc_async#builtins:max(w0 -> w1)",
    ]
    assert found[0].cpu_parent.name == "step"
    profiled.export_chrome_trace(str(tmp_path / "profile.json"))
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert odd.name.startswith("rpc_sync#a?b?c?x1b[31m?x0a</script>%s{}é😀")
    assert found[0].name in [event.get("name") for event in events]
