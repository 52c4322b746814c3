"""Where the key comes from, and where it never goes."""

import hashlib
import hmac
import stat

import pytest

from callees import echo
from worker_process import join_all

SECRET = "a secret that only these tests know"


@pytest.fixture
def keyless(cluster, tmp_path):
    """Makes processes whose only key is the one in a config folder of the test's."""

    def make(**variables):
        unset = {"GRADWIRE_KEY": None, "GRADWIRE_KEY_FILE": None}
        return cluster.process().setenv(**{**unset, "XDG_CONFIG_HOME": tmp_path, **variables})

    return make


def test_the_three_sources_agree_whatever_whitespace_is_around_the_key(keyless, tmp_path):
    (tmp_path / "gradwire").mkdir()
    (tmp_path / "gradwire" / "key").write_text(f"{SECRET}\n")
    (tmp_path / "named").write_bytes(f"\ufeff\t{SECRET}\r\n\r\n".encode())
    workers = [
        keyless(GRADWIRE_KEY=f"  {SECRET} "),
        keyless(GRADWIRE_KEY_FILE=tmp_path / "named"),
        keyless(),
    ]
    for rank, each in enumerate(join_all(workers)):
        assert each.call((rank + 1) % 3, echo, rank) == rank


def test_the_variable_comes_before_the_named_file_and_that_before_the_default(keyless, tmp_path):
    (tmp_path / "named").write_text(SECRET)
    first = keyless(GRADWIRE_KEY=SECRET, GRADWIRE_KEY_FILE=tmp_path / "missing")
    join_all([first, keyless(GRADWIRE_KEY_FILE=tmp_path / "named")])
    assert not (tmp_path / "gradwire").exists()


def test_workers_that_start_together_make_one_private_file(keyless, tmp_path):
    workers = join_all([keyless() for _ in range(6)])
    assert workers[0].call("w5", echo, 1) == 1
    (file,) = (tmp_path / "gradwire").iterdir()
    assert (file.name, stat.S_IMODE(file.stat().st_mode)) == ("key", 0o600)
    assert len(bytes.fromhex(file.read_text())) == 32


def test_without_xdg_config_home_the_file_is_under_home(keyless, tmp_path):
    join_all([keyless(XDG_CONFIG_HOME=None, HOME=tmp_path)])
    assert (tmp_path / ".config" / "gradwire" / "key").is_file()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("GRADWIRE_KEY", " \n", "the key in GRADWIRE_KEY is empty"),
        ("GRADWIRE_KEY_FILE", "{}/empty", "the key in the file .*/empty is empty"),
        ("GRADWIRE_KEY_FILE", "{}/long", "longer than 4096 bytes"),
        ("GRADWIRE_KEY_FILE", "{}/missing", "cannot read the key from .*/missing: No such file"),
        ("XDG_CONFIG_HOME", "{}/empty", "set GRADWIRE_KEY .* cannot create the key file"),
    ],
)
def test_a_key_that_cannot_be_had_is_explained(keyless, tmp_path, variable, value, message):
    (tmp_path / "empty").touch()
    (tmp_path / "long").write_text("k" * 4097)
    with pytest.raises(RuntimeError, match=message):
        keyless(**{variable: value.format(tmp_path)}).join("w0", 0, 1)


def test_a_wrong_key_tells_both_how_to_share_one_and_shows_neither(keyless, capfd):
    workers = [keyless(GRADWIRE_KEY=f"{SECRET} {rank}") for rank in range(2)]
    for rank, each in enumerate(workers):
        each.begin_join(f"w{rank}", rank, 2)
    for each in workers:
        with pytest.raises(RuntimeError, match="different key.*set GRADWIRE_KEY to one") as caught:
            each.finish()
        assert SECRET not in str(caught.value)
    assert SECRET not in str(capfd.readouterr())


def test_the_key_is_not_in_the_store(keyless, tmp_path):
    workers = [keyless(GRADWIRE_KEY=SECRET) for _ in range(2)]
    join_all(workers, init_method=f"file://{tmp_path}/store")
    stored = (tmp_path / "store").read_bytes()
    assert b"w1" in stored
    link_key = hmac.digest(SECRET.encode(), b"\3\0\0\0tls\0\0\0\0", hashlib.sha256)
    assert SECRET.encode() not in stored and link_key not in stored


def test_a_record_that_was_changed_in_the_store_is_refused(keyless, tmp_path):
    store = tmp_path / "store"
    keyless(GRADWIRE_KEY=SECRET).join("original", 0, init_method=f"file://{store}")
    store.write_bytes(store.read_bytes().replace(b"original", b"imposter"))
    with pytest.raises(RuntimeError, match="different key"):
        keyless(GRADWIRE_KEY=SECRET).join("w1", 1, init_method=f"file://{store}")
