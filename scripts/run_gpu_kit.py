"""Runs gradwire's accelerator tests and benchmarks within eight minutes, and writes a report."""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import os
import runpy
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parent
SECONDS = 470
DESCRIBE = """
import platform, gradwire.rpc, devices, torch
print("gradwire", gradwire.__version__, "torch", torch.__version__)
print("Python", platform.python_version(), platform.platform())
for index in range(devices.COUNT):
    print(index, "simulated" if devices.SIMULATED else torch.cuda.get_device_properties(index))
"""
# The simulated device must be registered before a benchmark forks its workers.
BENCHMARK = """
import devices, runpy, sys
devices.start()
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def parts(device: str) -> list[tuple[str, list[str], int]]:
    """Each with its command, and the seconds that it must leave for those after it."""
    python, processes = sys.executable, min(8, len(os.sched_getaffinity(0)))
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    plugins = ["-p", "xdist.plugin", "-p", "pytest_timeout", "--timeout=120", f"-n{processes}"]
    pair = ["--devices", "fake:0", "fake:1", "--rounds=1"] if device == "fake" else ["--rounds=2"]
    return [
        ("The machine", [python, "-c", DESCRIBE], 410),
        ("C++ tests", [str(KIT / "tests/cpp/accelerator_tests"), "--gtest_brief=1"], 370),
        ("Python tests", [python, *pytest, *plugins, "tests/python/accelerator"], 140),
        ("Calls, beside torch's RPC", [python, "-c", BENCHMARK, "accelerator", *pair], 60),
        ("A split model, beside one process", [python, "-c", BENCHMARK, "device_split", *pair], 0),
    ]


def environment(device: str, packages: Path) -> dict[str, str]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"error: {sys.executable} has no torch. Run this with the Python that has")
    if not (KIT / f"python/gradwire/_native{importlib.machinery.EXTENSION_SUFFIXES[0]}").exists():
        series = runpy.run_path(str(KIT / "python/gradwire/_built_for.py"))["TORCH_SERIES"]
        sys.exit(
            "error: this kit is for another Python. Build one with: make gpu-kit "
            f"KIT_PYTHON=3.{sys.version_info.minor} KIT_TORCH={series}"
        )
    for wheel in KIT.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    modules = [KIT / "python", KIT / "tests/python/support", KIT / "benchmarks", packages]
    libraries = [Path(spec.origin).with_name("lib"), KIT / "tests/fake_accelerator"]
    libraries += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    return {
        **os.environ,
        "PYTHONPATH": ":".join(map(str, modules)),
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "GRADWIRE_TEST_DEVICE": device,
        "GRADWIRE_KEY": secrets.token_hex(),
    }


def run(command: list[str], variables: dict[str, str], seconds: float) -> tuple[str, str]:
    """Returns the verdict and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=KIT, env=variables, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = process.wait(seconds)
            verdict = f"failed with the status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return verdict, output.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "fake"], default="cuda", help="(cuda)")
    parser.add_argument("--report", type=Path, default="gpu-report.txt", help="(gpu-report.txt)")
    args = parser.parse_args()
    end, verdicts = time.monotonic() + SECONDS, []
    with args.report.open("w") as report, tempfile.TemporaryDirectory() as packages:
        variables = environment(args.device, Path(packages))
        for title, command, reserve in parts(args.device):
            start = time.monotonic()
            verdict, output = run(command, variables, end - reserve - start)
            verdicts.append(verdict)
            print(line := f"{title}: {verdict}, {time.monotonic() - start:.0f} s", flush=True)
            print(f"== {line}\n\n{output}", file=report, flush=True)
            if verdicts[0] != "passed":
                print(output, end="")
                break
    print(f"The report is in {args.report}")
    return 0 if set(verdicts) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
