"""Joining, barriers and shutdown in a job of both languages."""

import pytest
from mixed_jobs import PEER, cpp, run_mixed_job, running

import gradwire
from gradwire import _worker, rpc
from jobs import eventually, free_port, run_processes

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
        assert (_worker.worker().link_kind("cpp") == "shm") == (transport == "auto")

        assert cpp("barrier", ["cpp", "w0"], 0.05)[:2] == ("CallTimeout", "w0")
        with pytest.raises(gradwire.CallTimeout, match="waiting for worker 'w0'"):
            rpc.barrier(["cpp", "w0"])

    run_mixed_job(driver, names, transport=transport)


@pytest.mark.parametrize("names", [CPP_FIRST, CPP_LAST])
def test_shutdown_waits_for_work_that_goes_back_and_forth(names):
    options = rpc.Options(init_method=f"tcp://127.0.0.1:{free_port()}")

    def body(index):
        rpc.init_rpc(f"w{index}", None, names.index(f"w{index}"), 3, options)
        hops = rpc.rpc_async("cpp", "call", ("w1", "hop", 20))
        rpc.shutdown()
        assert hops.value() == 20

    with running([PEER, options.init_method], RANK=names.index("cpp"), WORLD_SIZE=3):
        run_processes(2, body)
