"""`cluster` and `gradwire worker`, on hosts with disks of their own."""

import os
import shutil
import signal
import sys

import pytest
import torch
from launched import mpirun_on, run_together
from torch import nn

import gradwire
from fresh_python import python, write
from gradwire import _cli, rpc
from gradwire._split import clusters
from jobs import eventually
from worker_process import WorkerState, finish_all

pytestmark = pytest.mark.usefixtures("optimizers_imported")

MASTER = "master:29500"


def enter(address, count, **options):
    WorkerState.cluster = gradwire.cluster(address, count, options=rpc.Options(**options))
    WorkerState.workers = WorkerState.cluster.__enter__()
    return WorkerState.workers


def leave():
    WorkerState.cluster.__exit__(None, None, None)


def make_model():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.2)) for _ in range(4)))


def train(model, before_step=lambda number: None):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        list(gradwire.pipeline(lambda part: model(part).square().mean().backward(), batch.chunk(2)))
        optimizer.step()

    with gradwire.recovery(model, optimizer, every=2) as run:
        for number in range(5):
            before_step(number)
            run(step, torch.randn(4, 64))
    return optimizer


def test_shards_and_recovery_between_hosts_that_share_no_files(make_network, on_hosts, tmp_path):
    network = make_network(4)
    (folder := tmp_path / "disk").mkdir()
    for host in network.hosts[1:]:
        host.run("mount", "-t", "tmpfs", "none", folder)
    driver, *workers = on_hosts(network, 0, 1, 2, 3)
    for each in workers[:2]:
        each.begin(_cli.main, ["worker", MASTER])
    assert sorted(driver.run(enter, MASTER, 2)) == ["worker1", "worker2"]
    workers[2].begin(_cli.main, ["worker", MASTER])

    def drive(victim):
        eventually(clusters.spare_workers)
        gradwire.save(folder / "start", make_model())
        with torch.device("meta"):
            models = make_model(), make_model()
        for model in models:
            gradwire.split(model, WorkerState.workers, checkpoint=folder / "start")
        train(models[0])
        gradwire.save(folder / "calm", models[0])
        optimizer = train(models[1], lambda it: it == 3 and os.kill(victim, signal.SIGKILL))
        gradwire.save(folder / "disturbed", models[1], optimizer)
        return set(map(gradwire.owner, models[1].parameters()))

    owners = driver.run(drive, workers[0].pid)
    assert len(owners) == 2 and "worker3" in owners
    driver.run(leave)
    assert finish_all(workers[1:]) == [0, 0]
    calm, disturbed = make_model(), make_model()
    gradwire.load(folder / "calm", calm)
    gradwire.load(folder / "disturbed", disturbed)
    torch.testing.assert_close(disturbed.state_dict(), calm.state_dict(), rtol=0, atol=0)


def test_a_stranger_is_told_about_the_key_and_the_driver_waits_on(cluster, capfd):
    driver, stranger, worker = cluster.spawn(3)
    address = f"127.0.0.1:{cluster.port}"
    driver.begin(enter, address, 1)
    assert stranger.setenv(GRADWIRE_KEY="another").run(_cli.main, ["worker", address]) == 1
    assert "scp -r ~/.config/gradwire" in capfd.readouterr().err
    worker.begin(_cli.main, ["worker", address])
    assert len(driver.finish()) == 1
    driver.kill()
    assert worker.finish() == 1
    assert f"the driver at {address} was lost" in capfd.readouterr().err


def test_another_release_is_named_on_both_sides(cluster, capfd):
    driver, worker = cluster.spawn(2)
    address = f"127.0.0.1:{cluster.port}"
    worker.run(setattr, torch, "__version__", "2.1.0")
    worker.begin(_cli.main, ["worker", address])
    with pytest.raises(RuntimeError, match="'worker1' on .* has torch 2.1.0, and the driver"):
        driver.run(enter, address, 1)
    assert worker.finish() == 1
    assert "has torch 2.1.0" in capfd.readouterr().err


def test_bad_arguments_and_missing_workers(cluster):
    for error, arguments in [(TypeError, ["node:1"]), (ValueError, ["node", 1])]:
        with pytest.raises(error, match="HOST:PORT"):
            gradwire.cluster(*arguments)
    with pytest.raises(RuntimeError, match="needs a launcher"), gradwire.cluster():
        pass
    with pytest.raises(gradwire.CallTimeout, match="only 0 of 2 workers came"):
        cluster.process().run(enter, f"127.0.0.1:{cluster.port}", 2, join_timeout=0.5)


SCRIPT = """
    import os, signal, sys, torch, gradwire
    from gradwire import rpc

    with gradwire.cluster() as workers:
        import accelerate
        assert accelerate.PartialState(cpu=True).num_processes == 1
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in workers))
        gradwire.split(model, workers)
        with gradwire.recovery(model) as run:
            if sys.argv[1:]:
                os.kill(rpc.rpc_sync(workers[0], os.getpid), signal.SIGKILL)
            run(lambda: model(torch.ones(2)).tolist())
        print(workers, set(map(gradwire.owner, model.parameters())) == set(workers))
"""


def test_gradwire_run_lets_the_survivors_handle_a_loss(tmp_path):
    output, errors = python(
        "-m", "gradwire", "run", "--nproc", "3", write(tmp_path, SCRIPT), "kill"
    )
    assert output == "['worker1', 'worker2'] False\n"
    assert "rank 1 ended with status 137" in errors


def test_a_loss_that_nobody_handles_is_the_status(tmp_path):
    source = """
        import os
        from gradwire import rpc
        rpc.init_rpc("w{rank}")
        rpc.barrier()
        os._exit(7) if os.environ["RANK"] == "1" else rpc.shutdown()
    """
    python("-m", "gradwire", "run", "--nproc", "2", write(tmp_path, source), status=7)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_under_open_mpi_rank_zero_drives(make_network, tmp_path):
    command = [*mpirun_on(make_network(1).hosts[0]), sys.executable, write(tmp_path, SCRIPT)]
    (output,) = run_together(command, GRADWIRE_INTERFACE=None)
    assert "['worker1'] True\n" in output
