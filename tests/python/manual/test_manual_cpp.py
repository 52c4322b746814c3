"""Each C++ sample stands in samples.cpp, which runs and does what the manual says."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from fragments import Program, launcher_variables
from pages import SAMPLES, samples

from folders import BUILD
from jobs import LIMIT, run_processes

SOURCE = Path(__file__).with_name("samples.cpp")
PROGRAM = BUILD / "tests" / "cpp" / "manual_samples"


@pytest.mark.parametrize("sample", samples("cpp"), ids=lambda sample: sample.name)
def test_the_sample_is_an_excerpt_of_the_source(sample):
    assert " ".join(sample.text.split()) in " ".join(SOURCE.read_text().split())


@pytest.fixture
def start(tmp_path):
    assert PROGRAM.exists(), f"{PROGRAM} is missing; `make build` builds it"
    with contextlib.ExitStack() as stack:

        def start_one(name, variables=None):
            process = subprocess.Popen(
                [PROGRAM, name],
                cwd=tmp_path,
                env={**os.environ, **(variables or launcher_variables(1)[0])},
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_one


def output_of(process):
    output, _ = process.communicate(timeout=LIMIT)
    assert process.returncode == 0
    return output


def test_the_trainer_drives_the_servers_weights_to_zero(start):
    trainer, server = map(start, ["trainer", "server"], launcher_variables(2))
    assert output_of(trainer) == ""
    assert float(output_of(server)) < 1e-3


def test_python_and_cpp_call_each_other(start, optimizers_imported):
    variables = launcher_variables(2)
    server = start("mixed_server", variables[1])

    def trainer(rank):
        os.environ.update(variables[rank])
        Program().run(SAMPLES["mixed.md#python-and-c-in-one-job python 1"], batch=torch.ones(4, 8))

    run_processes(1, trainer)
    assert output_of(server) == "4 4 stepped\n"


def test_a_type_with_a_codec_travels(start):
    assert output_of(start("codec")) == "cat 3\n"


def test_the_optimizer_follows_its_schedule_and_saves(start, tmp_path):
    # Under a constant gradient Adam moves by its rate. libtorch's StepLR counts from zero.
    assert float(output_of(start("optimizer"))) == pytest.approx(101e-3 + 49e-4, abs=1e-3)
    assert (tmp_path / "optimizer.pt").exists()


def test_it_traces_and_prints_the_status(start, tmp_path):
    assert output_of(start("observing")).splitlines()[1].split()[:3] == ["trainer", "0", "alive"]
    events = json.loads((tmp_path / "job.json").read_text())["traceEvents"]
    assert "call forward" in {event.get("name") for event in events}
