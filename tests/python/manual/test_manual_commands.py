"""A page's commands run in its order, beside the files that it gives, and print what it shows."""

import concurrent.futures
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from pages import SAMPLES, samples
from torch.distributed.run import parse_args

from folders import BUILD, CHECKOUT
from jobs import LIMIT, free_port

# Only these run. They stay on loopback.
RUNS = r"gradwire (run|doctor)\b|(\.venv/bin/)?python (?!\S+/finetune|train\.py)\S+\.py\b"
DOES_NOT_RUN = {
    r"(apt|pip) install ": "changes the machine",
    r"gradwire demo$": "takes a minute; test_split_rnn.py runs it for a second",
    r"python \S+/finetune.py ": "downloads a model; test_training_examples.py uses a tiny one",
    r"conda create |export OPENSSL_ROOT_DIR=": "downloads; `make dist` does the same",
    r"make ": "builds",
    r"scp ": "needs another machine",
    r"python train.py$|gradwire worker ": "these run together, in a test below",
    r"(sbatch|srun|mpirun|torchrun --nnodes) ": "needs several hosts; clusters/ makes some",
}
# The user's own program, where a page speaks of one.
SCRIPT = """
import torch.distributed.rpc
assert torch.distributed.rpc.rpc_sync.__module__.startswith("gradwire")
"""
NUMBER = re.compile(r"\d+\.\d*")


def commands_of(sample):
    return [line.partition(" #")[0].strip() for line in sample.text.splitlines()]


@pytest.fixture
def folder(tmp_path):
    """Looks like a clone that has been built."""
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, words in [("python", ""), ("gradwire", "-m gradwire")]:
        program = tmp_path / ".venv/bin" / name
        program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {words} "$@"\n')
        program.chmod(0o755)
    return tmp_path


def run(command, folder):
    path = os.pathsep.join([str(folder / ".venv/bin"), os.environ["PATH"]])
    with subprocess.Popen(
        shlex.split(command),
        cwd=folder,
        env={**os.environ, "PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=LIMIT)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, f"{command}:\n{output}\n{errors}"
    return output


def assert_shown(output, shown):
    """Another processor may round the last digit the other way."""
    assert NUMBER.split(output) == NUMBER.split(shown)
    for got, expected in zip(NUMBER.findall(output), NUMBER.findall(shown), strict=True):
        decimals = len(expected.partition(".")[2])
        assert float(got) == pytest.approx(float(expected), abs=decimals and 1.5 * 10**-decimals)


def commands(pattern):
    found = [command for sample in samples("sh") for command in commands_of(sample)]
    return [command for command in found if re.match(pattern, command)]


@pytest.mark.parametrize(
    "page",
    dict.fromkeys(
        sample.page
        for sample in samples("file", "sh", "output")
        if sample.kind != "sh" or set(commands_of(sample)) & set(commands(RUNS))
    ),
)
def test_the_page_works_from_top_to_bottom(page, folder):
    files, used, output = set(), set(), None
    for sample in samples("file", "sh", "output"):
        if sample.page != page:
            continue
        if sample.kind == "file":
            (folder / sample.file_name).write_text(sample.text)
            files.add(sample.file_name)
            used.update(f"{name}.py" for name in re.findall(r"from (\w+) import", sample.text))
        elif sample.kind == "sh":
            runnable = [command for command in commands_of(sample) if re.match(RUNS, command)]
            output = "".join(run(command, folder) for command in runnable)
            used.update(word for command in commands_of(sample) for word in command.split())
        else:
            assert_shown(output, sample.text)
    assert files <= used, "no command runs them"


def test_the_tutorials_workers_serve_its_driver(folder):
    address = f"localhost:{free_port()}"
    for sample in samples("file"):
        if sample.page == "tutorial.md":
            (folder / sample.file_name).write_text(sample.text.replace("node1:29500", address))
    (driver,), (worker,) = commands("python train.py"), commands("gradwire worker ")
    words = [driver, *[worker.replace("node1:29500", address)] * 2]
    with concurrent.futures.ThreadPoolExecutor(len(words)) as threads:
        output, *_ = threads.map(run, words, [folder] * len(words))
    assert_shown(output, SAMPLES["tutorial.md#1-train-in-one-process text 1"].text)


def test_each_command_runs_or_has_a_reason_not_to():
    assert set(commands("")) == set(commands("|".join([RUNS, *DOES_NOT_RUN])))
    assert [pattern for pattern in DOES_NOT_RUN if not commands(pattern)] == []


def test_every_sample_is_of_a_kind_that_some_test_takes():
    kinds = {"file", "sh", "output", "python", "pycon", "text", "cpp", "mermaid"}
    assert [sample.name for sample in SAMPLES.values() if sample.kind not in kinds] == []


@pytest.mark.parametrize("command", commands("torchrun "))
def test_torchrun_understands_its_options(command):
    arguments = parse_args(shlex.split(command.replace("$N", "0"))[1:])
    program = [arguments.training_script, *arguments.training_script_args]
    assert program in (["train.py"], ["gradwire", "doctor"])


@pytest.mark.parametrize("command", commands(r"python \S+/finetune.py "))
def test_the_finetuning_example_understands_its_options(command):
    import finetune

    assert finetune.parse_arguments(shlex.split(command)[2:]).text is not None


def test_the_readme_installs_what_a_build_needs_besides_torch():
    project = (CHECKOUT / "pyproject.toml").read_text()
    line = re.search(r"^requires = (.*)", project, re.MULTILINE)[1]
    needs = {need for need in re.findall(r'"(.*?)"', line) if not need.startswith("torch")}
    assert needs <= {word for command in commands("pip install ") for word in shlex.split(command)}
