"""Jobs under the real torchrun and mpirun, and under the variables that srun sets."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from launched import TORCHRUN, mpirun_on, run_together

import procfs
from folders import EXAMPLES, SUPPORT
from fresh_python import python_path
from gradwire import rpc
from worker_process import finish_all, shut_down


def test_the_rnn_trains_on_three_hosts_as_in_one_process_after_a_restart(make_network, tmp_path):
    network = make_network(3)
    worker = Path(__file__).with_name("rnn_worker.py")
    # torchrun ranks its nodes by these addresses.
    commands = [
        [
            *host.prefix,
            *TORCHRUN,
            *("--nnodes=3", f"--nproc-per-node={2 if number == 0 else 1}", "--max-restarts=1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=master", "--rdzv-id=rnn"),
            f"--rdzv-conf=is_host={number == 0}",
            f"--local-addr={network.address(number)}",
            *(worker, tmp_path),
        ]
        for number, host in enumerate(network.hosts)
    ]
    run_together(*commands, GRADWIRE_INTERFACE=None, **python_path(SUPPORT))

    ranks = json.loads((tmp_path / "ranks.json").read_text())
    assert [each["link_to_w0"] for each in ranks[1:]] == ["shm", "tls", "tls"]
    assert {each["hostname"] for each in ranks} == {"node"}
    assert len({each["network"] for each in ranks}) == 3
    assert [each["restarts"] for each in ranks] == [0, 0, 0, 1]


def test_torchrun_with_fixed_node_ranks_needs_only_the_masters_name(make_network):
    options = ["--nnodes=2", "--master-addr=master", "--master-port=29500"]
    commands = [
        [*host.prefix, *TORCHRUN, *options, f"--node-rank={number}", "-m", "gradwire", "doctor"]
        for number, host in enumerate(make_network(2).hosts)
    ]
    output, _ = run_together(*commands, GRADWIRE_INTERFACE=None)
    assert "A job of 2, found by torchrun" in output
    assert re.search(r"0 -> 1 +tls ", output)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_mpirun_needs_no_setting_on_one_node(make_network):
    command = [*mpirun_on(make_network(1).hosts[0]), sys.executable, "-m", "gradwire", "doctor"]
    (output,) = run_together(command, GRADWIRE_INTERFACE=None)
    assert "A job of 2, found by Open MPI" in output
    assert re.search(r"^Address +127\.0\.0\.1 ", output, re.MULTILINE)
    assert re.search(r"0 -> 1 +shm ", output)


def srun(processes, step, nodes, node_list):
    for rank, each in enumerate(processes):
        each.setenv(SLURM_JOB_ID=41, SLURM_STEP_ID=step, SLURM_PROCID=rank, SLURM_NTASKS=99)
        each.setenv(SLURM_STEP_NUM_TASKS=len(processes), SLURM_STEP_NUM_NODES=nodes)
        each.setenv(SLURM_STEP_NODELIST=node_list).begin(rpc.init_rpc, "w{rank}")
    return processes


def test_two_steps_of_a_slurm_job_share_nodes_and_need_no_setting(make_network, on_hosts):
    network = make_network(2)
    wide = srun(on_hosts(network, 0, 1, 1), 0, 2, "master,node[1]")
    narrow = srun(on_hosts(network, 0, 0), 1, 1, "master")
    finish_all(wide + narrow)
    assert wide[2].call("w0", rpc.get_worker_info) == rpc.WorkerInfo("w0", 0)
    assert narrow[0].call("w1", rpc.get_worker_info) == rpc.WorkerInfo("w1", 1)
    assert {each.host for each in procfs.listeners(narrow[0].pid)} == {"127.0.0.1"}
    shut_down(*wide)
    shut_down(*narrow)


def test_the_kubernetes_manifest_fits_its_schema_and_names_its_own_master():
    import kubernetes_validate
    import yaml

    service, job = yaml.safe_load_all((EXAMPLES / "launchers/kubernetes.yaml").read_text())
    for resource in (service, job):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    pod = job["spec"]["template"]["spec"]
    variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert variables["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert int(variables["WORLD_SIZE"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
