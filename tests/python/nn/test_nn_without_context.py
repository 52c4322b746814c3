"""A RemoteModule's forward is recorded without a context, and changed arguments come back."""

import collections
import copy
import dataclasses
import functools

import pytest
import torch
from torch import nn

from gradwire import rpc
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from jobs import eventually, held, job
from placements import exactly

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def remote_copy(module, to="w1"):
    return RemoteModule(to, copy.deepcopy, (module,))


@job(workers=3)
def test_a_plain_loop_trains_as_one_process_does():
    whole = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1))
    split = copy.deepcopy(whole)
    split[0], split[2] = remote_copy(whole[0]), remote_copy(whole[2], "w2")
    optimizers = {
        whole: torch.optim.Adam(whole.parameters()),
        split: DistributedOptimizer(torch.optim.Adam, parameter_rrefs(split)),
    }
    for batch in torch.randn(3, 4, 3):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
    exactly(split.state_dict(), whole.state_dict())


@job()
def test_the_graph_lasts_as_long_as_a_tensor_leads_to_it():
    whole = nn.Linear(3, 3)
    layer = remote_copy(whole)
    x = torch.randn(3, requires_grad=True)
    output = layer(layer(x).sin())
    assert rpc.rpc_sync("w1", held)["contexts"] == 2
    expected = torch.autograd.grad(whole(whole(x).sin()).sum(), x)
    for _ in range(2):
        exactly(torch.autograd.grad(output.sum(), x, retain_graph=True), expected)
    del output
    eventually(lambda: "contexts" not in rpc.rpc_sync("w1", held))


@dataclasses.dataclass
class Cache:
    keys: list
    seen: collections.Counter
    length: int = 0


class Caching(nn.Linear):
    def forward(self, x, cache, shelf):
        cache.keys.append(super().forward(x))
        cache.seen[len(x)] += 1
        cache.length += 1
        shelf.pop("old", None)
        shelf["newest"] = cache.keys[-1]
        return x.mul_(2) + sum(cache.keys)


def forward_later(layer, *arguments):
    return layer.forward_async(*arguments).wait()


@pytest.mark.parametrize("call", [nn.Module.__call__, forward_later])
@job()
def test_changes_to_arguments_come_back_with_their_gradients(call):
    whole, outcomes = Caching(3, 3), []
    whole.weight.requires_grad_(False)
    for layer in (whole, functools.partial(call, remote_copy(whole))):
        leaf = torch.arange(3.0, requires_grad=True)
        cache, shelf, x = Cache([], collections.Counter()), {"old": 1}, leaf * 1
        keys = cache.keys
        outputs = [layer(x, cache, shelf) for _ in range(3)]
        assert cache.keys is keys and shelf["newest"] is keys[-1]
        (outputs[-1] + keys[0].square() + x).sum().backward()
        outcomes.append([outputs, vars(cache), shelf, x, leaf.grad])
    torch.testing.assert_close(outcomes[1], outcomes[0])


class Unsqueezing(nn.Module):
    def forward(self, x):
        return x.unsqueeze_(0)


@job()
def test_a_change_of_shape_comes_back_unless_it_is_recorded():
    layer, x = RemoteModule("w1", Unsqueezing), torch.ones(2)
    layer(x)
    assert x.shape == (1, 2)
    with pytest.raises(RuntimeError, match="changed the shape or strides of an argument"):
        layer(torch.ones(2, requires_grad=True) * 2)
