"""What gradwire._torch.optimizers assumes of torch."""

import pytest
import torch

from gradwire._torch.optimizers import GradScalerBase, OptimizerBase, hook_all_steps
from jobs import run_processes

pytestmark = pytest.mark.usefixtures("optimizers_imported")


class Recorder(OptimizerBase):
    def __init__(self):
        super().__init__([torch.zeros(1)], {})
        self.calls = []

    def step(self):
        self.calls.append("step")

    def _before_scaler_step(self):
        self.calls.append("asked")


class Scaler(GradScalerBase):
    finite = True

    def _unscale_remote(self, optimizer, factor):
        optimizer.calls.append(factor)
        return self.finite


def test_state_dict_hooks_are_kept_in_four_dicts():
    optimizer, calls = Recorder(), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"saved": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state | {"loading": 1})
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer._run_pre_save_hooks()
    optimizer._run_post_load_hooks()
    assert calls == ["save", "loaded"]
    assert optimizer._run_post_save_hooks({}) == {"saved": 1}
    assert optimizer._run_pre_load_hooks({}) == {"loading": 1}


@pytest.mark.parametrize("finite", [True, False])
def test_a_scaler_asks_the_optimizer_then_unscales_and_steps_only_if_finite(finite):
    optimizer, scaler = Recorder(), Scaler("cpu", init_scale=4)
    scaler.finite = finite
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.calls == ["asked", 0.25, "step"][: 3 if finite else 2]
    assert scaler.get_scale() == (4 if finite else 2)


def test_the_global_hook_runs_once_after_a_step_of_any_optimizer():
    def body(_):
        def hook(optimizer, args, kwargs):
            optimizer.calls.append("hook")

        optimizer = Recorder()
        hook_all_steps(hook)
        hook_all_steps(hook)
        optimizer.step()
        assert optimizer.calls == ["step", "hook"]

    run_processes(1, body)
