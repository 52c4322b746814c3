"""scripts/check_layers.py catches each kind of fault. `make lint` runs it on the real tree."""

from pathlib import Path

import pytest

from fresh_python import python

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"
HEADERS = [
    "src/base/a.h",
    "src/rpc/a.h",
    "src/autograd/a.h",
    "src/transport/tcp/a.h",
    "include/gradwire/worker.h",
]


def check(folder, files, status):
    for name, text in {**dict.fromkeys(HEADERS, ""), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return python(SCRIPT, folder, status=status)[1]


@pytest.mark.parametrize(
    ("folder", "header"),
    [
        ("src/base", "rpc/a.h"),
        ("src/base", "../rpc/a.h"),
        ("src/rref", "autograd/a.h"),
        ("src/rpc", "gradwire/worker.h"),
        ("include/gradwire", "base/a.h"),
        ("src/transport/shm", "transport/tcp/a.h"),
        ("src/transport", "transport/tcp/a.h"),
        ("src/transport", "ATen/core/Tensor.h"),
        ("src/api", "pybind11/pybind11.h"),
        ("src/api", "torch/csrc/autograd/python_variable.h"),
        ("python/bindings", "torch/csrc/distributed/rpc/rpc_agent.h"),
    ],
)
def test_a_wrong_include_is_named(tmp_path, folder, header):
    output = check(tmp_path, {f"{folder}/b.h": f'\n#include "{header}"'}, status=1)
    assert output == f"{folder}/b.h:2: {folder} may not include {header}\n"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("tensor.unsafeGetTensorImpl();", "unsafeGetTensorImpl"),
        ("at::_sparse_coo_tensor_unsafe(a);", "at::_sparse_coo_tensor_unsafe"),
        ("tensor._values();", "_values"),
        ("tensor->_values();", "_values"),
        ("using c10::impl::getDeviceGuardImpl;", "c10::impl"),
        ("torch::autograd::impl::gradient_edge(a);", "autograd::impl"),
        ('f("//", torch::autograd::Engine::get_default_engine());', "Engine"),
        ("THPVariable_Wrap(a);", "THPVariable_Wrap"),
        ("#include <torch/csrc/autograd/engine.h>", "torch/csrc/autograd/engine.h"),
        ("#include <c10/core/impl/COW.h>", "c10/core/impl/COW.h"),
    ],
)
def test_torchs_private_api_is_refused_outside_torch_internals(tmp_path, code, name):
    folders = "src/rpc", "src/torch_internals", "python/bindings/torch_internals"
    output = check(tmp_path, {f"{each}/b.h": f"/*\n*/ \n{code}" for each in folders}, status=1)
    assert output == f"src/rpc/b.h:3: {name} is private to torch: wrap it in torch_internals\n"


def test_public_torch_names_and_private_ones_in_prose_pass(tmp_path):
    code = '#include <torch/csrc/autograd/edge.h>\nProgressEngine a("GraphTask");  // at::detail'
    assert check(tmp_path, {"src/rpc/b.h": code}, status=0) == ""


def test_a_new_folder_needs_a_place(tmp_path):
    assert "src/new is not in LAYERS" in check(tmp_path, {"src/new/a.h": ""}, status=1)


@pytest.mark.parametrize(
    "statement", ["import p.a", "from p import a", "from .a import x", "def f():\n from . import a"]
)
def test_a_circle_of_imports_is_named(tmp_path, statement):
    files = {"python/p/a.py": "from p.b import y", "python/p/b.py": statement}
    output = check(tmp_path, files, status=1)
    assert "p.a -> p.b -> p.a" in output or "p.b -> p.a -> p.b" in output


def test_what_goes_one_way_passes(tmp_path):
    files = {
        "src/api/b.cpp": '#include "base/a.h"\n#include "gradwire/worker.h"\n#include <c10/x.h>',
        "python/p/a.py": "from p.b import y",
        "python/p/b.py": "if TYPE_CHECKING:\n from p import a",
    }
    assert check(tmp_path, files, status=0) == ""
