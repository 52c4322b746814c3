"""What remote tensors and pipelines assume about torch's Python side."""

import gc
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint


def test_a_tensor_keeps_its_python_object_and_class_while_only_torch_holds_it():
    class Marked(torch.Tensor):
        pass

    holder, gradient = torch.ones(1), torch.ones(1)
    gradient.__class__ = Marked
    holder.grad = gradient
    del gradient
    gc.collect()
    assert type(holder.grad) is Marked


def test_only_passes_that_accumulate_say_so_to_the_one_entry_of_the_engine():
    x = torch.ones((), requires_grad=True)
    entry = torch.autograd._engine_run_backward
    with mock.patch.object(torch.autograd, "_engine_run_backward", wraps=entry) as seen:
        (x * 2).backward()
        torch.autograd.grad(x * 2, x)
    assert [call.kwargs["accumulate_grad"] for call in seen.call_args_list] == [True, False]


def test_seeding_and_checkpoints_find_the_generator_in_one_global():
    with mock.patch.object(torch.random, "default_generator", wraps=torch.Generator()) as seen:
        before = torch.default_generator.get_state()
        torch.manual_seed(1)
        checkpoint(torch.sin, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert {call[0] for call in seen.method_calls} == {"manual_seed", "get_state", "set_state"}
    assert torch.equal(torch.default_generator.get_state(), before)
