"""A split model is converted, copied, saved and loaded as any other."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from split_models import OWNERS, assert_same, backward_once, blocks, local, train
from torch import nn, optim
from torch.optim import swa_utils

import gradwire
from gradwire import rpc
from jobs import job

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def tied():
    model = nn.Sequential(*blocks(), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[-1].weight = model[0].linear.weight
    return model


def owners(model):
    return [gradwire.owner(each) for each in model.state_dict().values()]


@job(workers=3)
def test_conversions_and_freezing():
    def scenario(model):
        backward_once(model)
        model[1].requires_grad_(False)
        before = owners(model)
        model.cpu().to("cpu").double().to(torch.bfloat16).float()
        assert owners(model) == before
        assert all(isinstance(each, nn.Parameter) for each in model.parameters())
        return train(model, optim.SGD(model.parameters()))

    assert_same(tied, scenario)


@job(workers=3)
def test_a_deep_copy_is_apart_and_on_the_same_workers():
    def scenario(model):
        twin = copy.deepcopy(model)
        assert owners(twin) == owners(model)
        assert twin[-1].weight is twin[0].linear.weight
        return train(twin, optim.Adam(twin.parameters())), twin.state_dict()

    assert_same(tied, scenario)


@job(workers=3)
def test_moving_averages():
    def scenario(model):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        decay = swa_utils.get_ema_multi_avg_fn(0.5)
        averages = [
            swa_utils.AveragedModel(model),
            swa_utils.AveragedModel(model, None, None, decay),
        ]
        by_hand, on_driver = copy.deepcopy(model), local(model.state_dict())
        for _ in range(3):
            train(model, optimizer, 1)
            for average in averages:
                average.update_parameters(model)
            for name, value in model.state_dict().items():
                by_hand.state_dict()[name].lerp_(value, 0.5)
                on_driver[name].lerp_(value, 0.5)
        return [each.state_dict() for each in (*averages, by_hand)], on_driver

    assert_same(blocks, scenario)


@job(workers=3)
def test_saving_writes_plain_tensors_and_training_resumes():
    def scenario(model):
        optimizer = optim.Adam(model.parameters())
        train(model, optimizer)
        file = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        assert b"gradwire" not in file.getvalue()
        train(model, optimizer)
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert {type(each) for each in weights.values()} == {torch.Tensor}
        assert weights["5.weight"].data_ptr() == weights["0.linear.weight"].data_ptr()
        before = owners(model)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        return weights, train(model, optimizer), owners(model) == before

    assert_same(tied, scenario)


@job(workers=3)
def test_a_pickled_model_is_a_local_one():
    model = gradwire.split(tied(), OWNERS).eval()
    loaded, x = pickle.loads(pickle.dumps(model)), torch.randn(5, 8)
    assert {type(each) for each in loaded.parameters()} == {nn.Parameter}
    assert torch.equal(loaded(x), model(x))
    assert torch.equal(rpc.rpc_sync("w1", torch.neg, (model(x).detach(),)), -loaded(x))


@job(workers=3)
def test_an_array_shares_its_values_with_the_tensor():
    def scenario(model):
        array = model[3].linear.weight.detach()[2:].numpy()
        array += 1
        seen = [backward_once(model)]
        optim.SGD(model.parameters(), lr=1).step()
        seen.append(torch.tensor(array))
        array[0] = 0
        del array
        np.asarray(model[0].linear.bias.detach())[:] = 5
        return seen, backward_once(model)

    assert_same(blocks, scenario)


@job(workers=3)
def test_assigning_data():
    def scenario(model):
        before, fresh, flat = owners(model), torch.randn(8, 8), torch.randn(16)
        model[0].linear.weight.data = fresh
        model[3].linear.weight.data = model[3].linear.weight.data * 2
        assert owners(model) == before
        model[1].linear.bias.data = flat[:8]
        fresh.mul_(2)
        flat.mul_(2)
        model[2].linear.weight = nn.Parameter(model[2].linear.weight + 1)
        model[2].linear.bias = type(model[2].linear.bias)(torch.ones(8), requires_grad=True)
        return train(model, optim.Adam(model.parameters()))

    assert_same(blocks, scenario)


@job(workers=3)
def test_values_print_and_convert():
    model = gradwire.split(nn.Linear(2, 1), ["w1"])
    nn.init.constant_(model.weight, 0.5)
    assert repr(model.weight) == "tensor([[0.5000, 0.5000]], requires_grad=True, owner='w1')"
    total = model.weight.sum().detach()
    assert (f"{total:.2f}", float(total), bool(total)) == ("1.00", 1.0, True)
    assert model.weight.tolist() == [[0.5, 0.5]]
    assert torch.from_dlpack(model.weight.detach()).tolist() == [[0.5, 0.5]]
    assert (model.weight.device, gradwire.owner(torch.ones(1))) == (torch.device("cpu"), None)


@job(workers=3)
def test_what_needs_the_memory_itself_raises():
    model = gradwire.split(nn.Linear(2, 2), ["w1"])
    bare = torch.zeros(2, 2)
    bare.data = model.weight.detach()
    for use in (bare.sum, bare.numpy, bare.tolist, lambda: model.weight.detach().apply_(abs)):
        with pytest.raises(RuntimeError, match="on another worker"):
            use()
    with pytest.raises(RuntimeError, match="share_memory_.*'w1'"):
        model.share_memory()


@job(workers=3)
def test_an_operator_does_not_overtake_a_large_write_before_it(transport):
    weight = gradwire.split(nn.Linear(2048, 1024), OWNERS[:1]).weight.detach()
    for value in range(20):
        weight.copy_(torch.full(weight.shape, float(value)))
        assert weight[-1, -1].item() == value
