"""Real use stays within the limits, and past one there is a clear refusal."""

import pytest
import torch

from callees import echo
from gradwire import _worker, rpc
from jobs import MIB
from worker_process import WorkerState, await_block, block, release, shut_down


def test_100_000_calls_can_be_in_flight(cluster):
    def begin_calls():
        WorkerState.futures = [rpc.rpc_async("w1", abs, (-number,)) for number in range(100_000)]
        return _worker.worker().counts()["calls"]

    w0, w1 = cluster.job(2, rpc_timeout=0, failure_timeout=0)
    w1.stop()
    assert w0.run(begin_calls) == 100_000
    w1.resume()
    assert w0.run(lambda: [each.wait() for each in WorkerState.futures]) == list(range(100_000))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones([1] * 65), "65 dimensions.*64"),
        (lambda: list(torch.empty((1 << 18) + 1, 0).unbind()), "262145 tensors.*limit is 262144"),
        (lambda: [torch.empty(1 << 30, dtype=torch.uint8) for _ in range(65)], "limit is 64 GiB"),
    ],
    ids=["dimensions", "tensors", "bytes"],
)
def test_a_message_past_a_limit_is_refused_before_it_is_sent(cluster, make, message):
    w0, w1 = cluster.job(2)
    with pytest.raises(RuntimeError, match=message):
        w0.run(lambda: rpc.rpc_sync("w1", len, (make(),)))
    assert w0.call("w1", echo, torch.ones([1] * 64)).dim() == 64
    shut_down(w0, w1)


def test_python_values_nest_deeper_than_language_neutral_ones(cluster):
    value = []
    for _ in range(100):
        value = [value]
    w0, _ = cluster.job(2)
    assert w0.call("w1", echo, value) == value


def test_a_fast_sender_is_held_back_instead_of_filling_a_slow_receiver(cluster, transport):
    def flood():
        tensor = torch.ones(4 * MIB, dtype=torch.uint8)
        WorkerState.futures = [rpc.rpc_async("w1", len, (tensor,)) for _ in range(48)]
        return _worker.worker().counts()["held_back"]

    w0, w1 = cluster.job(2, transport=transport, num_worker_threads=1)
    w0.run(lambda: setattr(WorkerState, "blocker", rpc.rpc_async("w1", block)))
    w1.run(await_block)
    assert w0.run(flood) == 48 - 128 // 4
    w1.run(release)
    assert w0.run(lambda: [each.wait() for each in WorkerState.futures]) == [4 * MIB] * 48
    shut_down(w0, w1)
