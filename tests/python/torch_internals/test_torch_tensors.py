"""What gradwire._torch.tensors and .trees assume of torch."""

import collections

import pytest
import torch

from gradwire._torch import tensors, trees


class Tagged(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("tag",)


@pytest.mark.parametrize("kind", [Tagged, Slotted])
def test_changing_the_class_keeps_a_tensors_place_in_the_graph(kind):
    leaf = torch.ones(1, requires_grad=True)
    with torch.no_grad():
        new_leaf = tensors.with_class(torch.ones(1, requires_grad=True), kind)
    assert (type(new_leaf), new_leaf.is_leaf, new_leaf.requires_grad) == (kind, True, True)
    doubled = 2 * leaf
    with torch.no_grad():
        result = tensors.with_class(doubled, kind)
    result.backward()
    assert (type(result), leaf.grad.item()) == (kind, 2)


@pytest.mark.parametrize("kind", [Tagged, Slotted])
def test_the_object_state_holds_attributes_and_slots(kind):
    source, target = (torch.ones(1).as_subclass(kind) for _ in range(2))
    assert tensors.state_of(source) is None
    source.tag = 3
    tensors.set_state(target, tensors.state_of(source))
    assert target.tag == 3


def test_the_copy_of_an_async_collective_tensor_is_plain():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    wrapper = AsyncCollectiveTensor(torch.ones(1))
    assert tensors.is_async_collective(wrapper)
    assert type(wrapper.clone()) is torch.Tensor


def test_pytree_reaches_into_the_usual_containers_and_keeps_their_types():
    pair = collections.namedtuple("Pair", "a b")
    one = torch.ones(())
    value = pair([one, "text"], collections.OrderedDict(key=(one,)))
    assert len(list(trees.tensors_in(value))) == 2
    mapped = trees.map_tensors(lambda tensor: 2 * tensor, value)
    assert mapped == pair([2, "text"], {"key": (2,)})
    assert (type(mapped), type(mapped.b)) == (pair, collections.OrderedDict)
