"""PyTorch's own tests of its RPC, those in names.txt: the ones that observe public behaviour."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def ask():
    command = [sys.executable, HERE / "torch_suites.py"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as runner:

        def ask(name):
            print(name, file=runner.stdin, flush=True)
            line = runner.stdout.readline()
            assert line, f"the runner ended with {runner.wait()}"
            return json.loads(line)

        yield ask


@pytest.mark.parametrize("name", (HERE / "names.txt").read_text().split())
def test_passes_on_gradwire(ask, name):
    answer = ask(name)
    if "skip" in answer:
        pytest.skip(answer["skip"])
    if "failure" in answer:
        pytest.fail(answer["failure"], pytrace=False)


def test_a_name_that_torch_lacks_is_skipped(ask):
    assert (
        "has no RpcTest.test_of_another_version" in ask("RpcTest.test_of_another_version")["skip"]
    )


def test_a_failing_rank_is_reported_with_its_output(ask):
    # This one reads the state of PyTorch's own agent.
    answer = ask("RpcTest.test_rref_context_debug_info")
    if "skip" in answer:
        pytest.skip(answer["skip"])
    assert "ended with 1" in answer["failure"]
    assert "Traceback" in answer["failure"]
