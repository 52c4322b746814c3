"""The type hints: the native module's are true, and a user's program gets useful ones."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import gradwire
from folders import CHECKOUT
from fresh_python import write
from gradwire._extension import native

PACKAGE = Path(gradwire.__file__).parent
STUB = ast.parse((PACKAGE / "_native.pyi").read_text())


def declared(scope):
    """The nodes of a module or class of the stub, by name. Its aliases are not among them."""
    nodes = {}
    for node in scope.body:
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            nodes[node.name] = node
        elif isinstance(node, ast.AnnAssign):
            nodes[node.target.id] = node
    return nodes


def scopes():
    yield STUB, native
    for name, node in declared(STUB).items():
        if isinstance(node, ast.ClassDef):
            yield node, getattr(native, name)


def functions():
    """Each overload comes with its position among those of its name."""
    for scope, owner in scopes():
        nodes = [node for node in scope.body if isinstance(node, ast.FunctionDef)]
        for index, node in enumerate(nodes):
            overload = sum(each.name == node.name for each in nodes[:index])
            yield f"{owner.__name__}.{node.name}", node, vars(owner)[node.name], overload


def public(names):
    return {name for name in names if not name.startswith("_")}


def signature_of(function, overload):
    """Each parameter's name, type and default, and the result, from pybind11's docstring."""
    overloads = re.findall(r"^\d+\. (.+)$", function.__doc__, re.MULTILINE)
    line = (overloads or function.__doc__.splitlines()[:1])[overload]
    line = re.sub(r"<([\w.]+): \d+>", r"\1", line)  # a member of an enum
    parameters, result = re.fullmatch(r"\w*\((.*)\) -> (.+)", line).groups()
    found = re.findall(r"(\w+): (.+?)(?: = (.+?))?(?:, /)?(?=, \w+: |$)", parameters)
    return [each for each in found if each[0] != "self"], result


def is_compatible(hint, built):
    """pybind11 knows the exact type of what it converts, and only the outline of Python's."""
    hint, built = ast.unparse(hint), built.replace("gradwire._native.", "")
    if built in ("None", "bool", "int", "float", *declared(STUB)):
        return hint.removesuffix(" | None") == built  # a null pointer is None
    if built == "str":
        return hint in ("str", "bytes")
    return built not in ("tuple", "list", "dict") or hint.startswith(f"{built}[")


def test_the_package_says_that_it_is_typed():
    assert (PACKAGE / "py.typed").is_file()


def test_the_stub_has_the_names_of_the_native_module_and_no_others():
    for scope, owner in scopes():
        assert public(declared(scope)) == public(vars(owner)), owner.__name__


def test_the_stub_has_the_signatures_of_the_native_module():
    for name, node, built, overload in functions():
        is_property = "property" in map(ast.unparse, node.decorator_list)
        assert is_property == isinstance(built, property), name
        if is_property:
            assert built.fset is None, name
            continue
        parameters, result = signature_of(getattr(built, "__func__", built), overload)
        unnamed, named = (
            [each for each in group if each.arg != "self"]
            for group in (node.args.posonlyargs, node.args.args)
        )
        names = [f"arg{place}" for place in range(len(unnamed))] + [each.arg for each in named]
        assert names == [each[0] for each in parameters], name
        defaults = [default for _, _, default in parameters if default]
        assert list(map(ast.unparse, node.args.defaults)) == defaults, name
        for hint, (_, kind, _) in zip(unnamed + named, parameters, strict=True):
            assert is_compatible(hint.annotation, kind), f"{name}: {hint.arg} is {kind}"
        assert is_compatible(node.returns, result), f"{name} returns {result}"


# Strict mode reports a `type: ignore` that ignores nothing, so each marked line must be caught.
PROGRAM = """
    from typing import Any

    import torch
    from torch import Tensor, nn
    from typing_extensions import assert_type

    import gradwire
    from gradwire import autograd, rpc
    from gradwire.nn import RemoteModule, parameter_rrefs
    from gradwire.optim import DistributedOptimizer

    @rpc.define("count")
    def count(text: str) -> int:
        return len(text)

    async def count_soon(text: str) -> int:
        return await rpc.rpc_async("server", count, args=(text,))

    @rpc.functions.async_execution
    def count_later(text: str) -> torch.futures.Future[int]:
        return rpc.rpc_async("server", count, args=(text,))

    def describe(module: rpc.RRef[nn.Module]) -> str:
        return repr(module.local_value())

    def calls(x: Tensor) -> None:
        assert_type(rpc.rpc_sync("server", torch.add, args=(x, 1)), Tensor)
        assert_type(rpc.rpc_sync(1, count_soon, ["a"], timeout=2), int)
        assert_type(rpc.rpc_sync(rpc.get_worker_info(), count_later, kwargs={"text": "a"}), int)
        assert_type(rpc.rpc_sync("server", "count", ("a",)), Any)
        future = rpc.rpc_async("server", count, ("a",))
        assert_type(future.then(lambda done: done.value() / 2).wait(), float)
        torch.futures.wait_all([future])
        layer = rpc.remote("server", nn.Linear, (4, 1))
        assert_type(layer.to_here(), nn.Linear)
        assert_type(layer.owner().name, str)
        describe(layer)
        layer.rpc_sync().forward(x)

    def train(x: Tensor) -> None:
        rpc.init_rpc("trainer", rpc_backend_options=rpc.Options(transport="tcp", rpc_timeout=5))
        model = nn.Sequential(RemoteModule("server", nn.Linear, (4, 4)), nn.Linear(4, 1))
        assert_type(parameter_rrefs(model), list[rpc.RRef[nn.Parameter]])
        optimizer = DistributedOptimizer(torch.optim.SGD, parameter_rrefs(model), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        try:
            with gradwire.trace("job.json"), autograd.context() as context_id:
                autograd.backward(context_id, [model(x).sum()])
                assert_type(autograd.get_gradients(context_id)[x], Tensor)
                optimizer.step(context_id)
        except gradwire.WorkerLost as error:
            assert_type(error.worker, str)
        schedule.step()
        assert_type(gradwire.status().workers[0].links[0].bytes_sent, int)
        gradwire.rpc.shutdown()

    def mistakes(x: Tensor) -> None:
        gradwire.instal()  # type: ignore[attr-defined]
        from gradwire import rcp  # type: ignore[attr-defined]
        rpc.rpc_snyc("server", count)  # type: ignore[attr-defined]
        rpc.rpc_sync("server", count("a"))  # type: ignore[call-overload]
        rpc.rpc_sync("server", count, timeout="1")  # type: ignore[call-overload]
        rpc.rpc_async("server", count).wait().upper()  # type: ignore[attr-defined]
        rpc.Options(transport="udp")  # type: ignore[arg-type]
        rpc.Options(timeout=1)  # type: ignore[call-arg]
        describe(rpc.RRef(x))  # type: ignore[arg-type]
        count(1)  # type: ignore[arg-type]
        autograd.backward([x])  # type: ignore[call-arg, arg-type]
"""


def test_mypy_accepts_a_typical_program_and_catches_its_mistakes(tmp_path):
    # With the settings and the cache of `make lint`, so that only one of them reads torch.
    command = [sys.executable, "-m", "mypy", "--strict", write(tmp_path, PROGRAM)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
