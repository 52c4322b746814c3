"""Backward passes and optimizer steps with tensors on an accelerator."""

import concurrent.futures
import contextlib
import copy
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import devices
from callees import parameters_of
from devices import FIRST, SECOND, assert_is, delay, job, late, on_hold, side_stream, simulated_only
from folders import SUPPORT, TESTS
from fresh_python import python, python_path
from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer
from latches import Latch

if devices.SIMULATED:
    import torch._dynamo  # for optimizers: each forked worker would take seconds over it

VALUES = torch.arange(1.0, 5.0, dtype=torch.float64)
PLACES = ("cpu", FIRST, SECOND)
kept = []


class Slow(torch.autograd.Function):
    """Its gradient comes late."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        if not gradient.is_cpu:
            delay(gradient.device, seconds=0.005)
        return gradient.clone()


def slow_square(tensor):
    return Slow.apply(tensor) ** 2


def leaf(device=FIRST, values=VALUES):
    return values.to(device, copy=True).requires_grad_()


def gradient_by_context(context, loss, tensor):
    autograd.backward(context, [loss])
    return autograd.get_gradients(context)[tensor]


def gradient_by_grad(context, loss, tensor):
    loss.backward()
    return tensor.grad


both_kinds = pytest.mark.parametrize("gradient", [gradient_by_context, gradient_by_grad])


@both_kinds
@pytest.mark.parametrize(("here", "there"), [(FIRST, SECOND), (FIRST, "cpu"), ("cpu", FIRST)])
def test_a_gradient_goes_back_to_the_device_of_its_tensor(here, there, gradient):
    def driver():
        x = leaf(here)
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", slow_square, (x,)).sum()
            assert_is(gradient(context, loss, x), 2 * VALUES, here)

    devices.run_job(driver, maps={"w0": {"w1": {here: there}}})


@job(maps={"w0": {"w1": {FIRST: "cpu"}}})
def test_tensors_that_met_on_one_device_get_their_gradients_apart():
    x, y = leaf(FIRST), leaf("cpu", VALUES + 1)
    with autograd.context():
        rpc.rpc_sync("w1", torch.mul, (x, y)).sum().backward()
    assert_is(x.grad, VALUES + 1, FIRST)
    assert_is(y.grad, VALUES, "cpu")


def wander(seed, depth, x, remote=True):
    """A random program that moves between devices and workers, and reuses and drops results."""
    choices = random.Random(seed)
    values = [x]
    for _ in range(3):
        place, to, inner = choices.choice(PLACES), choices.randrange(3), choices.random()
        first, second = (choices.choice(values).to(place if remote else "cpu") for _ in range(2))
        value = torch.sin(Slow.apply(first)) + first * second / 4
        if depth > 0 and choices.random() < 0.7:
            arguments = (inner, depth - 1, value, remote)
            value = rpc.rpc_sync(to, wander, arguments) if remote else wander(*arguments)
        values.append(value)
    return values[-1]


def check_program(seed, gradient):
    expected = leaf("cpu")
    wander(seed, 2, expected, remote=False).sum().backward()
    x = leaf(PLACES[seed % 3])
    with autograd.context() as context:
        found = gradient(context, wander(seed, 2, x).sum(), x)
        assert found.device == x.device
        torch.testing.assert_close(found.cpu(), expected.grad)


@both_kinds
@pytest.mark.parametrize("repeatable", [False, True])
@job(workers=3)
def test_many_passes_at_once_through_any_mix_of_devices_match_one_process(gradient, repeatable):
    torch._C._set_deterministic_algorithms(repeatable)

    def check_on_side_streams(seed):
        with side_stream(FIRST), side_stream(SECOND) if seed % 2 else contextlib.nullcontext():
            check_program(seed, gradient)

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(check_on_side_streams, range(12)))


@job()
def test_a_second_derivative_crosses():
    x = leaf()
    with autograd.context():
        cube = rpc.rpc_sync("w1", torch.pow, (x, 3))
        (slope,) = torch.autograd.grad(cube.sum(), x, create_graph=True)
        assert_is(torch.autograd.grad(slope.sum(), x)[0], 6 * VALUES, FIRST)


@pytest.mark.parametrize("reentrant", [False, True])
@job()
def test_a_checkpoint_on_a_device_repeats_its_call_in_the_context(reentrant):
    def region(tensor):
        return rpc.rpc_sync("w1", slow_square, (tensor,)) * tensor

    x = leaf()
    with autograd.context():
        checkpoint(region, x, use_reentrant=reentrant, preserve_rng_state=False).sum().backward()
    assert_is(x.grad, 3 * VALUES**2, FIRST)
    assert torch.autograd.is_multithreading_enabled()


def on_device_threads(context, loss, tensor):
    with torch.autograd.set_multithreading_enabled(True):
        return gradient_by_grad(context, loss, tensor)


def check_programs_on_device_threads():
    for seed in range(6):
        check_program(seed, on_device_threads)
    torch._C._set_deterministic_algorithms(True)
    with pytest.warns(UserWarning, match="not repeatable"):
        for seed in range(6):
            check_program(seed, on_device_threads)


def test_a_pass_may_run_on_torchs_device_threads():
    # torch starts them once, which may have been before this process had the device.
    python(
        "-c",
        f"import devices, {__name__} as tests\n"
        "devices.run_job(tests.check_programs_on_device_threads, workers=3)",
        environment=python_path(SUPPORT, TESTS / "accelerator"),
    )


def make_weight():
    return leaf(SECOND)


def weigh(weight, tensor):
    return Slow.apply(weight.local_value()) * tensor


def gradient_of(weight, context):
    return autograd.get_gradients(context)[weight.local_value()]


@job()
def test_the_gradients_of_a_pass_on_one_stream_are_read_on_any_other():
    with side_stream(), autograd.context() as context:
        x = leaf()
        autograd.backward(context, [slow_square(x).sum()])
        with side_stream():
            assert_is(autograd.get_gradients(context)[x], 2 * VALUES)


@job()
def test_passes_on_different_streams_add_up_in_one_context():
    x = leaf()
    with autograd.context() as context:
        for _ in range(3):
            with side_stream():
                autograd.backward(context, [slow_square(x).sum()])
        assert_is(autograd.get_gradients(context)[x], 6 * VALUES)


@job()
def test_the_memory_of_a_contexts_gradient_is_kept_for_whoever_reads_it():
    x = leaf()
    with autograd.context() as context:
        autograd.backward(context, [slow_square(x).sum()])
        with side_stream() as reader:
            gradient = autograd.get_gradients(context)[x]
            devices.hold()
            doubled = gradient * 2
    del gradient
    kept.extend((-VALUES).to(FIRST) for _ in range(8))
    devices.release()
    with reader:
        assert_is(doubled, 4 * VALUES)


def grad_on_host(reference):
    return reference.local_value().grad.cpu()


@job()
def test_functions_see_what_a_plain_backward_on_another_stream_wrote():
    x = leaf()
    reference = rpc.RRef(x)
    with side_stream(), autograd.context():
        rpc.rpc_sync("w1", slow_square, (Slow.apply(x),)).sum().backward()
    assert_is(rpc.rpc_sync("w0", grad_on_host, (reference,)), 2 * VALUES)


@job()
def test_a_pass_does_not_wait_for_the_roots_device_to_send_its_gradients():
    weight = rpc.remote("w1", make_weight)
    x = VALUES.to(FIRST)
    with autograd.context() as context:
        loss = rpc.rpc_sync("w1", weigh, (weight, x)).sum()
        other = leaf("cpu") * 1
        reached = Latch()
        other.register_hook(lambda _: reached.open())
        with concurrent.futures.ThreadPoolExecutor() as threads:
            with on_hold():
                done = threads.submit(autograd.backward, context, [loss, other.sum()])
                reached.wait()
            done.result()
        assert_is(rpc.rpc_sync("w1", gradient_of, (weight, context)), VALUES, FIRST)


def with_failing_gradient(tensor):
    def fail(gradient):
        devices.fake_library().fake_fail(gradient.device.index)

    tensor.register_hook(fail)
    return tensor * 2


@simulated_only
@both_kinds
@job()
def test_a_failed_kernel_fails_the_pass(gradient):
    x = leaf()
    with autograd.context() as context:
        loss = rpc.rpc_sync("w1", with_failing_gradient, (x,)).sum()
        with pytest.raises(RuntimeError, match="failed on worker 'w1'.*illegal instruction"):
            gradient(context, loss, x)


class AskingSGD(torch.optim.SGD):
    """As Adam does on CUDA, to learn whether a graph is being captured."""

    def step(self):
        torch.accelerator.current_stream().query()
        super().step()


def devices_in_use():
    return [bool(devices.fake_library().fake_has_context(index) & 1) for index in range(2)]


@simulated_only
@job()
def test_training_makes_no_context_on_another_device():
    weight = rpc.remote("w1", torch.nn.Parameter, (VALUES.to(FIRST),))
    optimizer = DistributedOptimizer(AskingSGD, [weight], lr=1.0)
    with autograd.context() as context:
        autograd.backward(context, [weight.to_here().sum()])
        optimizer.step(context)
    assert_is(weight.to_here(), VALUES - 1)
    assert rpc.rpc_sync("w1", devices_in_use) == [False, True]


def value_on_host(reference):
    return reference.local_value().detach().cpu()


@job()
def test_a_step_on_a_side_stream_comes_after_the_gradients_and_before_later_functions():
    x = leaf()
    reference = rpc.RRef(x)
    optimizer = DistributedOptimizer(torch.optim.SGD, [reference], lr=1.0)
    with autograd.context() as context:
        autograd.backward(context, [slow_square(x).sum()])
        with side_stream():
            optimizer.step(context)
    assert_is(rpc.rpc_sync("w0", value_on_host, (reference,)), -VALUES)


def moved(module, device):
    return module.to(device)


@pytest.mark.parametrize("stream", [contextlib.nullcontext, side_stream])
@job(workers=3)
def test_training_across_devices_and_workers_matches_one_process(stream):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4, dtype=torch.float64) for _ in range(3)]
    batches = torch.randn(4, 5, 4, dtype=torch.float64)
    first = copy.deepcopy(layers[0]).to(FIRST)
    second = rpc.remote("w1", moved, (layers[1], SECOND))
    third = rpc.remote("w2", moved, (layers[2], "cpu"))
    references = [rpc.RRef(parameter) for parameter in first.parameters()]
    references += rpc.rpc_sync("w1", parameters_of, (second,))
    references += rpc.rpc_sync("w2", parameters_of, (third,))
    optimizer = DistributedOptimizer(torch.optim.Adam, references, lr=0.1)
    for batch in batches:
        with stream(), autograd.context() as context:
            hidden = second.rpc_sync().forward(first(late(batch)).tanh())
            output = third.rpc_sync().forward(hidden.cpu()).to(FIRST)
            autograd.backward(context, [output.square().mean()])
            optimizer.step(context)
        torch.accelerator.current_stream(FIRST).synchronize()

    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    local = torch.optim.Adam(parameters, lr=0.1)
    for batch in batches:
        local.zero_grad()
        layers[2](layers[1](layers[0](batch).tanh())).square().mean().backward()
        local.step()
    for reference, expected in zip(references, parameters, strict=True):
        torch.testing.assert_close(reference.to_here().detach().cpu(), expected.detach())
