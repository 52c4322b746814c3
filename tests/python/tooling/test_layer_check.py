"""scripts/check_layers.py catches each kind of fault. `make lint` runs it on the real tree."""

import pytest

from folders import CHECKOUT
from fresh_python import python

SCRIPT = CHECKOUT / "scripts" / "check_layers.py"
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
