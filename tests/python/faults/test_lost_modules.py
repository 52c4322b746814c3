"""Modules and optimizers whose owner has gone."""

import pytest
import torch
from torch import nn

from gradwire import WorkerLost
from gradwire.nn import RemoteModule, parameter_rrefs
from gradwire.optim import DistributedOptimizer
from worker_process import WorkerState, shut_down

pytestmark = pytest.mark.usefixtures("optimizers_imported")


def keep_a_model():
    model = nn.Sequential(RemoteModule("w1", nn.Linear, (2, 2)))
    WorkerState.value = model, DistributedOptimizer(torch.optim.SGD, parameter_rrefs(model))


def use_what_was_lost():
    model, optimizer = WorkerState.value
    for use in (model.state_dict, model.zero_grad, optimizer.step, optimizer.state_dict):
        with pytest.raises(WorkerLost, match="'w1'"):
            use()
    return repr(model[0])


def use_a_new_module():
    return RemoteModule("w1", nn.Identity)(7)


def test_a_lost_owner_is_an_error_and_its_replacement_takes_new_modules(cluster):
    w0, old = cluster.dynamic_job(2)
    w0.run(keep_a_model)
    old.kill()
    new = cluster.process().join("w1", 1)
    assert w0.run(use_what_was_lost) == "RemoteModule(w1/cpu: <WorkerLost>)"
    assert w0.run(use_a_new_module) == 7
    shut_down(w0, new)


def test_a_module_of_an_earlier_job_does_not_hinder_the_next(cluster):
    w0, w1 = cluster.dynamic_job(2)
    w1.run(keep_a_model)
    shut_down(w1)
    w1.join("w1", 1)
    assert w1.run(use_a_new_module) == 7
    shut_down(w0, w1)
