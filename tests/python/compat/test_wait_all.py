"""What replaces `torch.futures.wait_all`."""

import pytest
import torch

from gradwire import rpc
from gradwire._compat.futures import wait_all
from jobs import job


def fan_out(depth):
    if depth == 0:
        return 1
    return sum(wait_all([rpc.rpc_async(rank, fan_out, (depth - 1,)) for rank in (0, 1)]))


@job(num_worker_threads=1)
def test_nested_calls_that_wait_for_all_do_not_starve_the_pool():
    assert fan_out(4) == 16


@job()
def test_it_leaves_at_the_first_error_and_takes_plain_futures():
    never, done = torch.futures.Future(), torch.futures.Future()
    done.set_result(1)
    assert wait_all([]) == []
    assert wait_all([done, rpc.rpc_async("w1", int, ("2",))]) == [1, 2]
    with pytest.raises(ValueError, match="invalid literal"):
        wait_all([never, rpc.rpc_async("w1", int, ("two",))])
