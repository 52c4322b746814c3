"""Remote references, from Python."""

import copy
import os
import pickle
import weakref

import pytest
import torch
from torch import nn

from gradwire import rpc
from jobs import eventually, held, job
from latches import Latch

alive = weakref.WeakSet()
kept = []


class Counter:
    def __init__(self, latch=None):
        if latch:
            latch.wait()
        self.count = 0
        alive.add(self)

    def add(self, amount=1):
        self.count += amount
        return self.count


def count_alive():
    return len(alive)


def keep(rref):
    kept.append(rref)


def fetch(rref):
    return rref.to_here()


def add_one(rref):
    return rref.to_here() + 1


@job()
def test_the_owner_gets_the_value_itself_and_others_a_copy():
    value = [1]
    rref = rpc.RRef(value)
    assert rref.local_value() is rref.to_here() is value
    assert (rref.is_owner(), rref.owner_name(), rref.owner().id) == (True, "w0", 0)
    rpc.rpc_sync("w1", lambda r: r.to_here().append(2), (rref,))
    assert value == [1]
    assert rpc.rpc_sync("w1", lambda r: r, (rref,)).local_value() is value
    with pytest.raises(RuntimeError, match="on worker 'w0'.*to_here"):
        rpc.rpc_sync("w1", rpc.RRef.local_value, (rref,))


@job(workers=4)
def test_a_reference_can_be_passed_on_before_its_value_exists(transport):
    latch = Latch()
    rref = rpc.remote("w1", latch.wait, ("made",))
    rpc.rpc_sync("w2", rpc.rpc_sync, ("w3", keep, (rref,)))
    futures = [rpc.rpc_async(to, fetch, (rref,)) for to in ("w0", "w1", "w2")]
    del rref
    latch.open()
    assert torch.futures.wait_all(futures) == ["made"] * 3
    assert rpc.rpc_sync("w3", lambda: fetch(take_kept())) == "made"


def take_kept():
    return kept.pop()


@job(workers=3)
def test_a_value_is_freed_with_its_last_holder():
    rref = rpc.remote("w1", Counter)
    rpc.rpc_sync("w2", keep, (rref,))
    rref.rpc_sync().add()
    del rref
    eventually(lambda: not held())
    assert rpc.rpc_sync("w2", lambda: take_kept().rpc_sync().add()) == 2
    eventually(lambda: rpc.rpc_sync("w1", count_alive) == 0)


@job()
def test_a_value_whose_reference_is_dropped_at_once_is_made_and_freed():
    made = Latch()
    rpc.remote("w1", lambda: (Counter(), made.open()))
    made.wait()
    eventually(lambda: rpc.rpc_sync("w1", count_alive) == 0)


@job(workers=3)
def test_a_value_keeps_the_references_inside_it():
    outer = rpc.remote("w1", lambda: [rpc.remote("w2", Counter)])
    assert outer.to_here()[0].rpc_sync().add() == 1
    assert outer.to_here()[0].rpc_sync().add() == 2
    del outer
    eventually(lambda: rpc.rpc_sync("w2", count_alive) == 0)


@job()
def test_a_value_may_make_calls_as_it_is_freed():
    class CallsOnDeletion:
        def __del__(self):
            rpc.rpc_sync("w0", keep, ("goodbye",))

    rpc.remote("w1", CallsOnDeletion)
    eventually(lambda: kept == ["goodbye"])


@pytest.mark.parametrize("owner", ["w0", "w1"])
@job()
def test_proxies_do_not_wait_for_the_value(owner):
    latch = Latch()
    counter = rpc.remote(owner, Counter, (latch,))
    future, rref = counter.rpc_async().add(0), counter.remote().add(amount=0)
    chained = rref.remote().bit_length().rpc_async().bit_length()
    assert not future.done()
    latch.open()
    assert (future.wait(), rref.to_here(), chained.wait()) == (0, 0, 0)
    assert counter.rpc_sync().add(5) == 5


@job(num_worker_threads=2)
def test_calls_on_a_value_that_does_not_exist_yet_take_no_threads():
    latch = Latch()
    counter = rpc.remote("w1", Counter, (latch,))
    futures = [counter.rpc_async().add(0) for _ in range(300)]
    assert len(rpc.rpc_sync("w1", os.listdir, ("/proc/self/task",))) < 30
    latch.open()
    assert torch.futures.wait_all(futures) == [0] * 300


@job()
def test_a_proxy_reaches_any_method_of_any_object():
    module, x = rpc.remote("w1", nn.Linear, (2, 3)), torch.ones(2)
    assert module.rpc_sync().forward(x).equal(module.rpc_sync().__call__(x))
    assert rpc.remote("w1", list, ("ab",)).rpc_sync().__getitem__(1) == "b"
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        module.rpc_sync().nothing()


@job(workers=3)
def test_a_failed_creation_is_raised_by_every_use_on_every_worker():
    rref = rpc.remote("w1", int, ("many",))
    for use in (
        rref.to_here,
        rref.to_here,
        rref.rpc_sync().bit_length,
        rref.remote().bit_length().to_here,
        rpc.rpc_async("w1", fetch, (rref,)).wait,
        rpc.rpc_async("w2", fetch, (rref,)).wait,
    ):
        with pytest.raises(ValueError, match="'many'"):
            use()


@job(workers=3, num_worker_threads=1)
def test_a_pipeline_of_references_runs_on_one_thread_each():
    latch = Latch()
    ends = []
    for start in range(5):
        rref = rpc.remote("w0", latch.wait, (start,))
        for stage in range(20):
            rref = rpc.remote(f"w{1 + stage % 2}", add_one, (rref,))
        ends.append(rref)
    latch.open()
    assert [end.to_here() for end in ends] == [20, 21, 22, 23, 24]


@job()
def test_a_reference_can_be_copied_but_not_saved():
    rref = rpc.remote("w1", Counter)
    assert copy.copy(rref).rpc_sync().add() == 1
    assert rref.rpc_sync().add() == 2
    with pytest.raises(RuntimeError, match="only be sent in a call"):
        pickle.dumps(rref)
