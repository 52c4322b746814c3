"""Joining, barriers and shutdown in a job of both languages."""

import signal

import pytest
import torch
from mixed_jobs import PEER, cpp, mixed_job, run_mixed_job, running

import gradwire
from callees import link_kind
from gradwire import _worker, autograd, rpc
from gradwire.optim import DistributedOptimizer
from gradwire.rpc._collectives import all_gather
from jobs import eventually, free_url, run_processes

NO_ERROR = ("", "", "")
CPP_FIRST, CPP_LAST = ("cpp", "w0", "w1"), ("w0", "w1", "cpp")

rpc.define("hop", lambda left: left and cpp("call", "w1", "hop", left - 1) + 1)


@pytest.mark.parametrize(("names", "transport"), [(CPP_FIRST, "tcp"), (CPP_LAST, "auto")])
def test_either_language_hosts_the_store_and_leads_barriers(names, transport):
    def driver():
        assert rpc.get_worker_info("cpp").id == names.index("cpp")
        others = [rpc.rpc_async("cpp", "barrier", ([], 0)), rpc.rpc_async("w1", rpc.barrier)]
        eventually(lambda: cpp("counts")["barriers"])
        assert not any(each.done() for each in others)
        rpc.barrier()
        assert [each.wait() for each in others] == [NO_ERROR, None]
        assert (link_kind("cpp") == "shm") == (transport == "auto")

        assert cpp("barrier", ["cpp", "w0"], 0.05)[:2] == ("CallTimeout", "w0")
        with pytest.raises(gradwire.CallTimeout, match="waiting for worker 'w0'"):
            rpc.barrier(["cpp", "w0"])

    run_mixed_job(driver, names, transport=transport)


@pytest.mark.parametrize("names", [CPP_FIRST, CPP_LAST])
def test_shutdown_waits_for_work_that_goes_back_and_forth(names):
    options = rpc.Options(init_method=free_url())

    def body(index):
        rpc.init_rpc(f"w{index}", None, names.index(f"w{index}"), 3, options)
        hops = rpc.rpc_async("cpp", "call", ("w1", "hop", 20))
        rpc.shutdown()
        assert hops.value() == 20

    with running([PEER, options.init_method], RANK=names.index("cpp"), WORLD_SIZE=3):
        run_processes(2, body)


@mixed_job()
def test_a_cpp_barrier_meets_a_gather_of_none_and_fails_one_of_values():
    pair = ["cpp", "w0"]
    other = rpc.rpc_async("cpp", "barrier", (pair, 0))
    with pytest.raises(RuntimeError, match=r"'cpp' is a C\+\+ worker, which gathers no values"):
        all_gather(1, pair, 0)
    assert other.wait() == NO_ERROR
    other = rpc.rpc_async("cpp", "barrier", (pair, 0))
    assert all_gather(None, pair, 0) == {"cpp": None, "w0": None}
    assert other.wait() == NO_ERROR


def test_a_cpp_worker_joins_a_dynamic_group_and_is_replaced():
    init_method = free_url()

    def is_serving():
        return "cpp" in dict(_worker.worker().members())

    def train():
        eventually(is_serving)
        other = rpc.rpc_async("cpp", "barrier", ([], 0))
        rpc.barrier()
        assert other.wait() == NO_ERROR
        weight = cpp("parameter", torch.tensor(3.0))
        optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.5)
        with autograd.context() as context:
            product = cpp("times", torch.tensor(2.0), weight)
            autograd.backward(context, [product])
            optimizer.step(context)
        assert weight.to_here() == 2
        assert cpp("call", "w1", "hop", 0) == 0
        return optimizer

    def body(_):
        rpc.init_rpc("w1", rank=0, rpc_backend_options=rpc.Options(init_method=init_method))
        with running([PEER, init_method, "until-told"], -signal.SIGKILL, RANK=1):
            optimizer = train()
            with pytest.raises(gradwire.WorkerLost):
                cpp("die")
        with running([PEER, init_method, "until-told"], RANK=1):
            train()
            with pytest.raises(gradwire.WorkerLost, match="'cpp'"):
                optimizer.step()
            cpp("leave")
        eventually(lambda: not is_serving())
        rpc.shutdown()

    run_processes(1, body)
