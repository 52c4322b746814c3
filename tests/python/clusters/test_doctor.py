"""`gradwire doctor`, alone and on every rank."""

import contextlib
import io
import itertools
import re

import pytest
import torch

from gradwire._cli import main
from gradwire._cli.doctor.job import rounds
from ucx_jobs import use_ucx
from worker_process import finish_all

MEASUREMENT = r" +[\d,]+ µs round trip +[\d,.]+ MB/s$"


def doctor(*words):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        return main(["doctor", *words]), output.getvalue()


def has_line(output, pattern):
    return re.search("^" + pattern, output, re.MULTILINE)


def on_every_rank(processes, *words):
    for rank, each in enumerate(processes):
        each.setenv(MASTER_ADDR="master", MASTER_PORT=29500, RANK=rank, WORLD_SIZE=len(processes))
        each.begin(doctor, *words)
    return finish_all(processes)


def test_alone_it_shows_the_host_and_its_local_links_but_not_the_key(cluster):
    status, output = cluster.process().setenv(GRADWIRE_KEY="open sesame").run(doctor)
    assert status == 0, output
    assert has_line(output, f"Versions .*torch {re.escape(torch.__version__)}")
    assert has_line(output, "Devices +cpu")
    assert has_line(output, r"Address +127\.0\.0\.1 \(GRADWIRE_INTERFACE is lo\)")
    assert has_line(output, "Local link +shm" + MEASUREMENT)
    assert has_line(output, "Local link +tls" + MEASUREMENT)
    assert has_line(output, "Key +from GRADWIRE_KEY")
    assert "sesame" not in output


def test_it_shows_that_ucx_is_in_use(cluster, monkeypatch):
    use_ucx(monkeypatch, "shm")
    status, output = cluster.process().run(doctor, "--ucx")
    assert status == 0, output
    assert has_line(output, r"Local link +tcp\+ucx" + MEASUREMENT)


def test_alone_it_fails_if_ucx_is_wanted_and_does_not_start(cluster):
    process = cluster.process().setenv(UCX_TLS="no_such_transport")
    status, output = process.run(doctor, "--ucx", "--transport=tcp", "--failure-timeout=2")
    assert status == 1
    assert has_line(output, "PROBLEM +the tcp link works, but UCX does not")


def test_it_names_the_pairs_that_lack_ucx(cluster, monkeypatch):
    use_ucx(monkeypatch, "shm")
    processes = cluster.spawn(3)
    processes[2].setenv(UCX_TLS="no_such_transport")
    for rank, each in enumerate(processes):
        url = f"{cluster.url}?rank={rank}&world_size=3"
        each.begin(doctor, f"--init-method={url}", "--ucx", "--failure-timeout=2")
    (status, output), *_ = finish_all(processes)
    assert status == 1
    assert has_line(output, r" +0 -> 1 +shm\+ucx" + MEASUREMENT)
    assert has_line(output, " +0 -> 2 +FAILED: the shm link works, but UCX does not")
    assert has_line(output, "1 of 3 pairs work")


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"GRADWIRE_INTERFACE": "nothing0"}, "no network interface 'nothing0'"),
        ({"GRADWIRE_KEY": " "}, "the key in GRADWIRE_KEY is empty"),
        ({"RANK": "x", "WORLD_SIZE": 2}, "RANK must be a whole number"),
        ({"RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}, "no world size"),
    ],
)
def test_a_bad_setting_is_named_once(cluster, variables, problem):
    status, output = cluster.process().setenv(**variables).run(doctor, "--transport=tcp")
    assert (status, output.count(problem)) == (1, 1), output


def test_a_rank_that_cannot_join_still_shows_its_host(cluster):
    url = f"{cluster.url}?rank=0&world_size=2"
    status, output = cluster.process().run(doctor, f"--init-method={url}", "--join-timeout=1")
    assert status == 1
    assert has_line(output, r"Address +127\.0\.0\.1")
    assert has_line(output, "PROBLEM .*rank 1 never came")


def test_on_every_rank_it_measures_each_pair(make_network, on_hosts):
    (status, output), *others = on_every_rank(on_hosts(make_network(2), 0, 1, 1), "--no-encrypt")
    assert (status, others) == (0, [(0, "")] * 2), output
    assert has_line(output, "Address +every interface")
    assert has_line(output, r"Ranks +1, 2\n(.+\n)+Address +10\.77\.0\.2 ")
    for pair, kind in [("0 -> 1", "tcp"), ("0 -> 2", "tcp"), ("1 -> 2", "shm")]:
        assert has_line(output, f" +{pair} +{kind}" + MEASUREMENT)
    assert has_line(output, "3 of 3 pairs work")


def test_it_finds_a_rank_that_can_dial_but_cannot_be_dialled(make_network, on_hosts):
    processes = on_hosts(make_network(3), 0, 1, 2)
    processes[2].setenv(GRADWIRE_INTERFACE="side0")
    (status, output), *_ = on_every_rank(processes, "--failure-timeout=2")
    assert status == 1
    assert has_line(output, " +0 -> 1 +tls" + MEASUREMENT)
    assert has_line(output, r" +0 -> 2 +FAILED: .*rank 0 cannot open a connection to 172\.17\.2\.1")
    assert has_line(output, r" +1 -> 2 +FAILED: .*cannot be reached at 172\.17\.2\.1")
    assert has_line(output, "1 of 3 pairs work")


def test_a_rank_that_cannot_dial_rank_0_says_so_itself(make_network, on_hosts):
    processes = on_hosts(make_network(2), 0, 1)
    processes[0].setenv(GRADWIRE_INTERFACE="side0")
    first, second = on_every_rank(processes, "--failure-timeout=1")
    assert (first[0], second[0]) == (1, 1)
    assert has_line(first[1], "Rank 1 FAILED")
    assert has_line(second[1], r"PROBLEM .*cannot be reached at 172\.17\.0\.1")


@pytest.mark.parametrize("count", [1, 2, 8, 9, 16])
def test_the_rounds_hold_each_pair_once_and_no_rank_twice(count):
    ranks = range(0, 2 * count, 2)
    planned = list(rounds(ranks))
    assert sorted(itertools.chain(*planned)) == list(itertools.combinations(ranks, 2))
    for pairs in planned:
        assert len(set(itertools.chain(*pairs))) == 2 * len(pairs)
