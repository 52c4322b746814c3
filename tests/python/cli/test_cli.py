import contextlib
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from fresh_python import python, started, write
from jobs import LIMIT, free_port

RUN = ("-m", "gradwire", "run")


def test_arguments_and_the_exit_status_pass_through(tmp_path):
    script = write(tmp_path, "import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    words = ["--nproc", "3", "-h", "--", "two words"]
    assert python(*RUN, script, *words, status=7) == (f"__main__ {words}\n", "")


def test_death_by_a_signal_is_reported_as_a_shell_would(tmp_path):
    script = write(tmp_path, "import os; os.kill(os.getpid(), 9)")
    assert python(*RUN, script, status=137) == ("", "")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([], "name the script"),
        (["absent.py"], "cannot find the script 'absent.py'"),
        (["--nproc", "0", __file__], "--nproc: must be a whole number from 1 up, not '0'"),
    ],
)
def test_a_bad_command_line_is_explained(words, text):
    assert text in python(*RUN, *words, status=2)[1]


def test_an_unrelated_child_gets_its_own_sitecustomize_and_no_torch(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", "mark = 'theirs'", "sitecustomize.py")
    source = """
        import subprocess, sys
        check = "import sys, sitecustomize; print(sitecustomize.mark, 'torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", check])
    """
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.getenv("PYTHONPATH")])])
    result = python(*RUN, write(tmp_path, source), environment={"PYTHONPATH": path})
    assert result == ("theirs False\n", "")


def test_a_plain_job_runs_silently_however_it_starts_its_workers(tmp_path):
    source = """
        import multiprocessing, subprocess, sys

        def work(rank):
            import torch
            from torch.distributed import autograd, rpc
            from torch.distributed.nn import RemoteModule

            assert rpc.RRef.__module__.startswith("gradwire")
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=3)
            if rank == 0:
                ones = torch.ones(1, requires_grad=True)
                with autograd.context() as context:
                    tripled = rpc.rpc_sync("w1", torch.mul, (ones, 3))
                    autograd.backward(context, [RemoteModule("w2", torch.nn.ReLU)(tripled).sum()])
                    print(autograd.get_gradients(context)[ones].item())
            rpc.shutdown()

        if __name__ == "__main__" and sys.argv[1:]:
            work(2)
        elif __name__ == "__main__":
            children = [
                multiprocessing.get_context(method).Process(target=work, args=(rank,))
                for rank, method in enumerate(["spawn", "forkserver"])
            ]
            for child in children:
                child.start()
            subprocess.run([sys.executable, __file__, "child"], check=True)
            for child in children:
                child.join()
                assert child.exitcode == 0
    """
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert python(*RUN, write(tmp_path, source), environment=environment) == ("3.0\n", "")


def test_nproc_runs_ranks_that_meet_twice_in_torchruns_store(tmp_path):
    source = """
        import os, sys
        import torch.distributed as dist
        from torch.distributed import rpc

        assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True"
        port = f"{int(os.environ['MASTER_PORT']):04X}"
        tables = [line.split() for v in ("", "6") for line in open(f"/proc/net/tcp{v}")]
        listening = [row[1] for row in tables if row[3] == "0A" and row[1].endswith(port)]
        assert f"0100007F:{port}" in listening and not any(a.startswith("0" * 8) for a in listening)

        output = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo announces itself in torch 2.10
        dist.init_process_group("gloo")
        os.dup2(output, 1)
        for generation in range(2):
            rpc.init_rpc(f"w{dist.get_rank()}")
            gathered = rpc.api._all_gather(generation)
            rpc.shutdown()
        if dist.get_rank() == 0:
            print(gathered, sys.argv[1:])
        dist.destroy_process_group()
    """
    result = python(*RUN, "--nproc", "2", write(tmp_path, source), "--n", "1")
    assert result == ("{'w0': 1, 'w1': 1} ['--n', '1']\n", "")


def test_the_status_of_a_failed_rank_passes_through_and_the_others_are_stopped(tmp_path):
    source = """
        import os, signal, sys
        sys.exit(5) if os.environ["RANK"] == "1" else signal.pause()
    """
    result = python(*RUN, "--nproc", "2", write(tmp_path, source), status=5)
    assert result == ("", "gradwire: rank 1 ended with status 5\n")


STUBBORN_FAMILY = """
    import os, signal, time

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    else:
        os.setsid()
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(120)
"""


@pytest.fixture
def default_ctrl_c():
    """A shell that runs pytest in the background makes it and its children ignore Ctrl-C."""
    keys = (signal.SIGINT, signal.SIGQUIT)
    before = [signal.signal(key, signal.default_int_handler) for key in keys]
    yield
    for key, handler in zip(keys, before, strict=True):
        signal.signal(key, handler)


@pytest.mark.usefixtures("default_ctrl_c")
@pytest.mark.parametrize(
    ("ranks", "sent"), [(None, signal.SIGINT), (None, signal.SIGTERM), (2, signal.SIGINT)]
)
def test_an_interruption_leaves_no_process(tmp_path, ranks, sent):
    options = ["--nproc", str(ranks)] if ranks else []
    script = write(tmp_path, STUBBORN_FAMILY)
    with started(*RUN, *options, script, stdout=subprocess.PIPE) as command:
        pids = [int(command.stdout.readline()) for _ in range(2 * (ranks or 1))]
        command.send_signal(sent)
        assert command.wait(LIMIT) == 128 + sent
    assert [pid for pid in pids if Path(f"/proc/{pid}").exists()] == []


@pytest.mark.usefixtures("default_ctrl_c")
def test_ctrl_c_at_a_terminal_reaches_the_script_and_lets_it_clean_up(tmp_path):
    source = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        print("ready", flush=True)
        print("from", signal.sigwaitinfo({signal.SIGINT}).si_pid, flush=True)
        sys.exit(3)
    """
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    with started(
        *RUN,
        write(tmp_path, source),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),  # takes the terminal
    ) as command:
        assert command.stdout.readline() == "ready\n"
        os.write(keyboard, b"\x03")
        assert command.wait(LIMIT) == 3
        assert command.stdout.read() == "from 0\n"
    os.close(keyboard)
    os.close(terminal)


# Reports each signal and its sender, until SIGUSR2.
LISTENER = """
    import os, signal, sys
    if sys.argv[1:]:
        os.setsid()
    heard = {signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    print("ready", flush=True)
    while (received := signal.sigwaitinfo(heard)).si_signo != signal.SIGUSR2:
        print(received.si_signo, received.si_pid, flush=True)
"""


def heard(command):
    return tuple(map(int, command.stdout.readline().split()))


@contextlib.contextmanager
def listening(folder, *arguments):
    """A LISTENER under `gradwire run`, which has shown that it passes signals on."""
    with started(*RUN, write(folder, LISTENER), *arguments, stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == "ready\n"
        command.send_signal(signal.SIGUSR1)
        assert heard(command) == (signal.SIGUSR1, command.pid)
        yield command
        command.send_signal(signal.SIGUSR2)  # comes after all that is passed on before it
        assert command.stdout.read() == ""
        assert command.wait(LIMIT) == 0


@pytest.mark.usefixtures("default_ctrl_c")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1])
def test_a_signal_to_the_process_group_arrives_once(tmp_path, sent):
    with listening(tmp_path) as command:
        command.send_signal(signal.SIGSTOP)  # or a second copy might merge with the first
        os.waitpid(command.pid, os.WUNTRACED)
        os.killpg(command.pid, sent)
        assert heard(command) == (sent, os.getpid())
        command.send_signal(signal.SIGCONT)


def test_a_signal_to_the_process_group_reaches_a_script_that_has_left_it(tmp_path):
    with listening(tmp_path, "leave") as command:
        os.killpg(command.pid, signal.SIGUSR1)
        assert heard(command) == (signal.SIGUSR1, command.pid)


def test_ranks_do_not_buffer_their_output(tmp_path):
    script = write(tmp_path, "import os; print('last words'); os._exit(0)")
    output, _ = python(*RUN, "--nproc", "1", script, environment={"PYTHONUNBUFFERED": ""})
    assert output == "last words\n"


@pytest.mark.usefixtures("default_ctrl_c")
def test_a_second_ctrl_c_kills_a_script_that_goes_on(tmp_path):
    with started(*RUN, write(tmp_path, LISTENER), stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == "ready\n"
        command.send_signal(signal.SIGINT)
        assert heard(command) == (signal.SIGINT, command.pid)
        command.send_signal(signal.SIGINT)
        assert command.wait(LIMIT) == 128 + signal.SIGKILL


@pytest.mark.usefixtures("default_ctrl_c")
def test_a_signal_to_the_command_and_then_to_its_group_counts_once(tmp_path):
    source = f"""
        import concurrent.futures, os, signal
        from gradwire._cli.run import signal_probe

        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, {{signal.SIGINT}})
        signal_probe._SAME_SIGNAL = {LIMIT}
        probe = signal_probe.GroupSignalProbe()
        seen = concurrent.futures.ThreadPoolExecutor().submit(probe.saw, signal.SIGINT)
        assert not concurrent.futures.wait([seen], timeout=0.5).done
        os.killpg(0, signal.SIGINT)
        print(seen.result(), signal.sigpending())
        probe.close()
    """
    assert python(write(tmp_path, source)) == ("True set()\n", "")


def test_a_users_signal_reaches_every_rank(tmp_path):
    source = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        os.write(1, b"ready\\n")
        signal.sigwait({signal.SIGUSR1})
        os.write(1, b"heard\\n")
    """
    with started(*RUN, "--nproc", "2", write(tmp_path, source), stdout=subprocess.PIPE) as command:
        assert [command.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        command.send_signal(signal.SIGUSR1)
        assert command.stdout.read() == "heard\n" * 2
        assert command.wait(LIMIT) == 0
