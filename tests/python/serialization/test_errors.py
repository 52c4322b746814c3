"""Exceptions on their way back to the caller."""

import builtins
import dataclasses
import errno
import json
import pickle
import subprocess
import sys
import threading
import traceback

import pytest
import torch

from gradwire import rpc
from jobs import job
from scripting import script

TEXT = "naïve \\n \n\n\t \\x41 😀 \0 \ud800 %s {0} '\""


class Odd(Exception):
    def __init__(self, code, *, where):
        super().__init__(f"code {code} at {where}")
        self.code, self.where = code, where


class Formatted(Exception):
    __slots__ = ("part",)

    def __init__(self, part):
        self.part = part

    def __str__(self):
        return f"broken {self.part}"


class Mute(Exception):
    def __str__(self):
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class NoPickle:
    def __reduce__(self):
        raise ValueError("refuses to be pickled")


class NoUnpickle:
    def __reduce__(self):
        return int, ("refuses to be unpickled",)


def fail(make):
    raise make()


def waits(to, function, *args):
    yield lambda: rpc.rpc_sync(to, function, args)
    yield lambda: rpc.rpc_async(to, function, args).wait()
    yield lambda: rpc.remote(to, function, args).to_here()


def raised(wait):
    try:
        wait()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def from_afar(make):
    """What `make()` is when it is raised two hops away."""
    return raised(lambda: rpc.rpc_sync("w1", rpc.rpc_sync, ("w0", fail, (make,))))


def printed(error):
    return "".join(traceback.format_exception(error))


@job()
def test_each_kind_of_call_raises_the_exception_with_its_traceback():
    for to in ("w0", "w1"):
        for wait in waits(to, fail, lambda: KeyError(TEXT, 2)):
            error = raised(wait)
            assert (type(error), error.args) == (KeyError, (TEXT, 2))
            assert f"On worker '{to}', in the call of 'test_errors:fail'" in printed(error)
            assert "raise make()" in printed(error)


@job(workers=4)
def test_an_exception_keeps_everything_over_many_hops():
    def make():
        error = ValueError(TEXT)
        error.evidence, error.__notes__ = torch.ones(2), ["a note"]
        return error

    call = "w3", fail, (make,)
    for hop in ["w2", "w1"] * 5:
        call = hop, rpc.rpc_sync, call
    error = raised(lambda: rpc.rpc_sync(*call))
    assert (type(error), str(error), error.__notes__) == (ValueError, TEXT, ["a note"])
    assert error.evidence.tolist() == [1, 1]
    assert all(f"On worker '{name}'" in printed(error) for name in ("w1", "w2", "w3"))


@job()
def test_exceptions_with_odd_constructors_keep_their_text_and_attributes():
    cases = [
        (lambda: Odd(7, where="home"), ["code", "where"]),
        (lambda: Formatted("wheel"), ["part"]),
        (lambda: Frozen(3), ["code"]),
        (lambda: OSError(errno.ENOENT, "gone", "a", None, "b"), ["errno", "filename", "filename2"]),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "reason"]),
        (lambda: SyntaxError("bad", ("f.py", 3, 1, "x =")), ["lineno", "text"]),
        (lambda: ImportError("no", name="m", path="p"), ["name", "path"]),
        (lambda: AttributeError("no", name="x"), ["name"]),
        (lambda: StopIteration(5), ["value"]),
        (lambda: json.JSONDecodeError("bad", "{", 1), ["pos", "doc"]),
        (lambda: subprocess.CalledProcessError(2, "ls", b"out"), ["returncode", "output"]),
        (lambda: torch.OutOfMemoryError("full"), []),
        (AssertionError, []),
    ]
    for make, names in cases:
        expected, error = make(), from_afar(make)
        assert isinstance(error, type(expected))
        assert (type(error).__name__, str(error)) == (type(expected).__name__, str(expected))
        for name in ["args", *names]:
            assert getattr(error, name) == getattr(expected, name)


@job()
def test_an_exception_of_a_local_class_or_without_text_keeps_its_type():
    class Local(LookupError):
        pass

    assert type(from_afar(lambda: Local("x"))) is Local
    assert type(from_afar(Mute)) is Mute


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there are no exception groups")
@job()
def test_an_exception_group_keeps_its_members():
    group = builtins.ExceptionGroup
    error = from_afar(lambda: group("all", [Odd(1, where="x"), group("inner", [KeyError(2)])]))
    assert isinstance(error, group)
    odd, inner = error.exceptions
    assert (type(odd), odd.where, str(odd)) == (Odd, "x", "code 1 at x")
    assert (error.message, inner.message, inner.exceptions[0].args) == ("all", "inner", (2,))


@job()
def test_parts_that_cannot_be_pickled_are_replaced_by_their_text():
    def make():
        error = ValueError("busy", NoPickle(), 3)
        error.lock, error.rref, error.itself, error.code = threading.Lock(), rpc.RRef(1), [error], 4
        return error

    error = from_afar(make)
    assert (type(error), error.args[::2], error.code) == (ValueError, ("busy", 3), 4)
    assert str(error).startswith("('busy', <test_errors.NoPickle object")
    assert "lock" in error.lock
    assert str(from_afar(lambda: Formatted(NoUnpickle()))).startswith("broken <test_errors.NoUn")


@job()
def test_an_exception_of_a_class_that_the_caller_lacks_keeps_its_text():
    def fail_with_new_class():
        kind = type("OnlyThere", (Exception,), {"__module__": __name__})
        sys.modules["test_errors"].OnlyThere = kind
        raise kind("naïve 😀")

    error = raised(lambda: rpc.rpc_sync("w1", fail_with_new_class))
    assert type(error) is RuntimeError
    assert "'w1'" in str(error)
    assert "OnlyThere: naïve 😀" in str(error)


@job()
def test_an_exit_in_a_handler_is_an_error_at_the_caller():
    for function, argument, name in [(sys.exit, 3, "SystemExit"), (fail, KeyboardInterrupt, "Key")]:
        for wait in waits("w1", function, argument):
            with pytest.raises(RuntimeError, match=name):
                wait()
    assert rpc.rpc_sync("w1", abs, (-1,)) == 1


@job()
def test_a_failure_to_pickle_or_unpickle_on_either_side_reaches_the_caller():
    for kind, text in [(NoPickle, "to be pickled"), (NoUnpickle, "to be unpickled")]:
        for wait in [*waits("w1", id, kind()), *waits("w1", kind)]:
            with pytest.raises(ValueError, match=text) as caught:
                wait()
            assert isinstance(caught.value, RuntimeError)
    for wait in waits("w1", threading.Lock):
        with pytest.raises(TypeError, match="cannot pickle.*lock"):
            wait()


def checked(x):
    if x.sum() < 0:
        raise ValueError("negative")
    return x


@pytest.mark.filterwarnings("ignore::FutureWarning")
@job()
def test_runtime_error_catches_what_torch_raised_as_one():
    x = -torch.ones(2)
    for kind, call in [
        (Odd, (fail, lambda: Odd(1, where=""))),
        (UnicodeDecodeError, (bytes.decode, b"\xff")),
        (IndexError, (torch.select, x, 0, 5)),
        (TypeError, (torch.add, x, "text")),
        (torch.jit.Error, (script(checked), x)),
    ]:
        for wait in waits("w1", *call):
            error = raised(wait)
            assert isinstance(error, kind)
            assert isinstance(error, RuntimeError)


@job()
def test_an_exception_that_became_a_runtime_error_can_be_pickled():
    copy = pickle.loads(pickle.dumps(from_afar(lambda: Odd(7, where="home"))))
    assert isinstance(copy, Odd)
    assert (str(copy), copy.code) == ("code 7 at home", 7)
