import pytest
import torch

from gradwire import autograd, rpc
from jobs import job


@job()
@pytest.mark.parametrize("unknown", [100, 10**15])
def test_an_unknown_context_is_refused_and_the_owner_is_unharmed(unknown):
    weight = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        total = rpc.remote("w1", torch.sum, (weight,))
        with pytest.raises(RuntimeError, match=f"autograd context with id: {unknown}"):
            total.backward(unknown)
        total.backward(context)
        assert autograd.get_gradients(context)[weight].tolist() == [1, 1]
