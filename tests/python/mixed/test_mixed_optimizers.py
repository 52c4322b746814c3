"""Each language's optimizer on parameters that the other owns."""

import functools

import pytest
import torch
from mixed_jobs import cpp, mixed_job

from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer

pytestmark = pytest.mark.usefixtures("optimizers_imported")

OWNERS = ("cpp", "w1", "w0", "cpp")
STOCK = [
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (torch.optim.Adam, {"betas": (0.5, 0.6), "amsgrad": True}),
    (torch.optim.AdamW, {}),
    (torch.optim.Adagrad, {"lr_decay": 0.5, "initial_accumulator_value": 0.1}),
    (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
]


def initial():
    return [torch.linspace(start, start + 1, 3, dtype=torch.double) for start in (1, -2, 3, 0.5)]


def place(values, owners):
    return [
        cpp("parameter", value)
        if owner == "cpp"
        else rpc.remote(owner, torch.nn.Parameter, (value.detach(),))
        for value, owner in zip(values, owners, strict=True)
    ]


def loss_of(tensors):
    return functools.reduce(torch.mul, tensors).square().sum()


@rpc.define("loss")
def remote_loss(rrefs):
    return loss_of(fetch(rrefs))


def fetch(rrefs):
    return [rref.to_here() for rref in rrefs]


def groups(parameters):
    return [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.2}]


@mixed_job()
def test_the_cpp_optimizer_steps_python_parameters_as_one_process_does(tmp_path):
    local = [torch.nn.Parameter(each) for each in initial()]
    optimizer = torch.optim.AdamW(groups(local), lr=0.1, weight_decay=0.5)
    optimizer.param_groups[1]["weight_decay"] = 0
    norms = []
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(local).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(local, 1).item())
        optimizer.step()
        optimizer.param_groups[1]["lr"] /= 2

    rrefs = place(initial(), OWNERS)
    assert cpp("train", rrefs[:2], rrefs[2:], 0, 4, str(tmp_path / "state")) == pytest.approx(norms)
    torch.testing.assert_close(fetch(rrefs), local)


@mixed_job()
def test_the_cpp_optimizer_resumes_bit_for_bit_on_owners_of_the_other_language(tmp_path):
    def train(rrefs, first, last):
        cpp("train", rrefs[:2], rrefs[2:], first, last, str(tmp_path / "state"))
        return fetch(rrefs)

    expected = train(place(initial(), OWNERS), 0, 6)
    halfway = train(place(initial(), OWNERS), 0, 3)
    resumed = train(place(halfway, ("w1", "cpp", "cpp", "w0")), 3, 6)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@mixed_job()
def test_the_cpp_optimizer_refuses_a_python_value_that_is_no_tensor(tmp_path):
    with pytest.raises(RuntimeError, match=r"'w1'.*a parameter must be a tensor.*of type set"):
        cpp("train", [rpc.remote("w1", set)], [], 0, 1, str(tmp_path / "state"))


def run_steps(optimizer, rrefs, count):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    norms = []
    for _ in range(count):
        with autograd.context() as context:
            autograd.backward(context, [remote_loss(rrefs)])
            norms.append(optimizer.clip_grad_norm_(1, context))
            optimizer.step(context)
        schedule.step()
    return norms


@mixed_job()
def test_the_python_optimizer_steps_cpp_parameters_as_one_process_does():
    for kind, options in STOCK:
        local = [torch.nn.Parameter(each) for each in initial()]
        plain = kind(groups(local), lr=0.1, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
        norms = []
        for _ in range(3):
            plain.zero_grad()
            loss_of(local).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(local, 1))
            plain.step()
            schedule.step()

        rrefs = place(initial(), OWNERS)
        optimizer = DistributedOptimizer(kind, groups(rrefs), lr=0.1, **options)
        torch.testing.assert_close(run_steps(optimizer, rrefs, 3), norms)
        torch.testing.assert_close(fetch(rrefs), local)
        state, expected = optimizer.state_dict(), plain.state_dict()
        torch.testing.assert_close(state["state"], expected["state"])
        assert state["param_groups"] == expected["param_groups"]


@mixed_job()
def test_the_python_optimizer_resumes_bit_for_bit_on_a_cpp_owner(tmp_path):
    for kind, options in STOCK:
        rrefs = place(initial(), OWNERS)
        optimizer = DistributedOptimizer(kind, groups(rrefs), lr=0.1, **options)
        run_steps(optimizer, rrefs, 2)
        torch.save(optimizer.state_dict(), tmp_path / "state.pt")
        copies = place(fetch(rrefs), OWNERS)
        resumed = DistributedOptimizer(kind, groups(copies), lr=7)
        resumed.load_state_dict(torch.load(tmp_path / "state.pt"))
        run_steps(optimizer, rrefs, 2)
        run_steps(resumed, copies, 2)
        torch.testing.assert_close(fetch(copies), fetch(rrefs), rtol=0, atol=0)


@mixed_job()
def test_the_python_optimizer_refuses_what_libtorch_lacks():
    rrefs = place(initial()[:1], ["cpp"])
    with pytest.raises(TypeError, match=r"'cpp' is a C\+\+ worker, which cannot run Adadelta"):
        DistributedOptimizer(torch.optim.Adadelta, rrefs)
    with pytest.raises(ValueError, match="cannot run with maximize=True"):
        DistributedOptimizer(torch.optim.Adam, rrefs, maximize=True)


@mixed_job()
def test_the_python_optimizer_adds_groups_and_clears_gradients_on_a_cpp_owner():
    first, second = place(initial()[:2], ["cpp", "cpp"])
    optimizer = DistributedOptimizer(torch.optim.SGD, [first, cpp("echo", first)], lr=1)
    optimizer.add_param_group({"params": [second], "lr": 2})
    with autograd.context():
        sum(fetch([first, second])).sum().backward()
    optimizer.step()
    expected = [initial()[0] - 1, initial()[1] - 2]
    torch.testing.assert_close(fetch([first, second]), expected)
    optimizer.zero_grad(set_to_none=False)
    assert cpp("grad", second).tolist() == [0, 0, 0]
    with autograd.context() as context:
        autograd.backward(context, [remote_loss([first, second])])
        optimizer.zero_grad()
        optimizer.step(context)
    assert cpp("grad", second) is None
    torch.testing.assert_close(fetch([first, second]), expected)
