"""The `gradwire` command. Parsing its arguments does not import torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import gradwire
from gradwire._cli.run.supervisor import supervise

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="gradwire", description=gradwire.__doc__)
    parser.add_argument("--version", action="version", version=f"gradwire {gradwire.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_demo_options(
        commands.add_parser(
            "demo",
            help="train a language model that is split over two processes",
            description="Trains an LSTM whose embedding and decoder live on a parameter server, "
            "then prints its perplexity and a sample.",
            allow_abbrev=False,
        )
    )
    _add_doctor_options(
        commands.add_parser(
            "doctor",
            help="check this host, or the links of a whole job",
            description="Prints versions, devices, the chosen address and links. Started on every "
            "rank, by torchrun, srun or mpirun, it tests each pair of ranks.",
            allow_abbrev=False,
        )
    )
    _add_worker_options(
        commands.add_parser(
            "worker",
            help="serve the driver of a split model",
            description="Joins the gradwire.cluster() at that address, and serves until it leaves. "
            "It may start before the driver, and needs the driver's key.",
            allow_abbrev=False,
        )
    )
    run = commands.add_parser(
        "run",
        usage="gradwire run [--nproc N] script.py [args ...]",
        help="run a torch.distributed.rpc program on gradwire",
        description="Runs a script, and each Python that it starts, after gradwire.install().",
        allow_abbrev=False,
    )
    run.add_argument("--nproc", type=positive, metavar="N", help="start N ranks on this machine")
    run.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="script.py", help="the script and its arguments"
    )
    arguments = parser.parse_args(argv)
    if arguments.command == "demo":
        from gradwire._cli.demo.train import demonstrate

        demonstrate(arguments.text, arguments.seconds, arguments.transport)
        return 0
    if arguments.command == "doctor":
        from gradwire._cli.doctor import examine

        return examine(arguments)
    if arguments.command == "worker":
        from gradwire._cli.worker import work

        names = ("transport", "join_timeout", "failure_timeout")
        options = {name: value for name in names if (value := getattr(arguments, name))}
        return work(arguments.address, arguments.device, options)
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        run.error("name the script to run")
    if not os.path.exists(words[0]):
        run.error(f"cannot find the script {words[0]!r}")
    # As under torchrun itself, a rank that is killed because another failed loses no output.
    is_rank = arguments.nproc is not None or "TORCHELASTIC_RUN_ID" in os.environ
    command = [sys.executable, *(["-u"] if is_rank else []), "--", *words]
    if arguments.nproc is not None:
        command = [
            sys.executable,
            "-m",
            "gradwire._cli.run.ranks",
            str(arguments.nproc),
            *command,
        ]
    return supervise(command, {**os.environ, "PYTHONPATH": _python_path()})


def _add_demo_options(demo: argparse.ArgumentParser) -> None:
    demo.add_argument(
        "--text", type=_path, metavar="FILE", help="the text to learn (Python's manual)"
    )
    demo.add_argument(
        "--seconds", type=positive, default=50, help="the time limit of training (50)"
    )
    _add_transport(demo)


def _add_doctor_options(doctor: argparse.ArgumentParser) -> None:
    doctor.add_argument(
        "--init-method", default="env://", metavar="URL", help="where the ranks meet (env://)"
    )
    _add_transport(doctor)
    doctor.add_argument("--no-encrypt", dest="encrypt", action="store_false", help="use plain TCP")
    doctor.add_argument("--ucx", action="store_true", help="use UCX; implies --no-encrypt")
    for name, default, meaning in [
        ("--join-timeout", 120, "how long to wait for the other ranks"),
        ("--failure-timeout", 10, "how long to wait for a silent rank"),
    ]:
        doctor.add_argument(
            name, type=positive, default=default, metavar="SECONDS", help=f"{meaning} ({default})"
        )


def _add_worker_options(worker: argparse.ArgumentParser) -> None:
    worker.add_argument("address", metavar="HOST:PORT", help="the address of the cluster")
    worker.add_argument(
        "--device", help="where to compute, such as cuda:1 or cpu (the first GPU without a worker)"
    )
    _add_transport(worker)
    for name, meaning in [
        ("--join-timeout", "how long to wait for the driver to start"),
        ("--failure-timeout", "how long to wait for a silent driver or worker"),
    ]:
        worker.add_argument(name, type=positive, metavar="SECONDS", help=meaning)


def _add_transport(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--transport",
        choices=["auto", "tcp"],
        default="auto",
        help="shared memory within a host, or TCP always (auto)",
    )


def _path(text: str) -> Path:
    """A shell leaves the tilde of `--text=~/book.txt` alone."""
    if not text:
        raise argparse.ArgumentTypeError("must name a file")
    return Path(text if os.path.exists(text) else os.path.expanduser(text))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _python_path() -> str:
    package = Path(gradwire.__file__).parent
    entries = [str(package / "_compat" / "startup"), os.environ.get("PYTHONPATH")]
    if package.parent == Path.cwd():  # `python -m` finds it there, and a script would not
        entries.append(str(package.parent))
    return os.pathsep.join(filter(None, entries))
