"""`gradwire demo`, and its split RNN, which trains as the same model does in one process."""

import re
import socket

import pytest

from callees import link_kind
from demo_training import assert_trains_as_one_process
from fresh_python import python, write
from gradwire._cli.demo.model import SplitLanguageModel
from gradwire.rpc._membership import free_loopback_url
from jobs import job

DEMO = ("-m", "gradwire", "demo")


@pytest.mark.usefixtures("optimizers_imported")
@job()
def test_fifty_steps_give_the_losses_and_weights_of_one_process(transport):
    assert_trains_as_one_process(lambda whole: SplitLanguageModel(whole, server="w1"))
    assert (link_kind("w1") == "shm") == (transport == "auto")


def test_a_short_run_lowers_the_perplexity_and_prints_no_warning():
    output, errors = python(*DEMO, "--seconds", "1")
    before, after = re.findall(r"perplexity \w+: +([\d.]+)", output.replace(",", ""))
    assert float(after) < float(before)
    assert output.partition("Sample:")[2].split()
    assert [line for line in errors.splitlines() if line and "Training" not in line] == []


@pytest.mark.parametrize(("exists", "cause"), [(False, "does not exist"), (True, "empty")])
def test_a_missing_or_empty_text_is_a_clear_error(tmp_path, exists, cause):
    path = tmp_path / "book.txt"
    if exists:
        path.touch()
    _, errors = python(*DEMO, "--text", path, status=1)
    assert "Traceback" not in errors
    assert str(path) in errors
    assert cause in errors.replace(str(path), "").lower()


def test_the_demo_needs_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GRADWIRE_KEY")
    text = write(tmp_path, "one two three four " * 300, "book.txt")
    nowhere = {"HOME": text, "XDG_CONFIG_HOME": text}  # nothing can be made inside a file
    output, _ = python(*DEMO, "--text", text, "--seconds", "1", environment=nowhere)
    assert output.startswith("1,080 words to learn from, vocabulary of 5\n")


def test_the_sample_is_printed_in_an_encoding_that_lacks_its_letters(tmp_path):
    text = tmp_path / "book.txt"
    text.write_text("café " * 1200, encoding="utf-16")
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    output, _ = python(*DEMO, "--text", text, "--seconds", "1", environment=ascii_only)
    assert "caf? caf?" in output


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    result = python(*DEMO, "--text", "~$book.txt", status=1)
    assert result == ("", "error: ~$book.txt does not exist\n")


def test_the_port_of_the_demo_is_kept_for_rank_0():
    address = ("127.0.0.1", int(free_loopback_url().rpartition(":")[2]))
    with socket.socket() as other, pytest.raises(OSError, match="already in use"):
        other.bind(address)
    socket.create_server(address).close()
