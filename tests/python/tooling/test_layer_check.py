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


def check_python(folder, files, status):
    return check(folder, {f"python/gradwire/{name}": text for name, text in files.items()}, status)


@pytest.mark.parametrize(
    "statement",
    [
        "import gradwire.rpc.a",
        "from gradwire.rpc import a",
        "from .a import x",
        "def f():\n from . import a",
    ],
)
def test_a_circle_of_imports_is_named(tmp_path, statement):
    files = {"rpc/a.py": "from gradwire.rpc.b import y", "rpc/b.py": statement}
    output = check_python(tmp_path, files, status=1).replace("gradwire.rpc.", "")
    assert "a -> b -> a" in output or "b -> a -> b" in output


@pytest.mark.parametrize(
    ("layer", "statement", "imported"),
    [
        ("_serialization", "from gradwire.rpc import RRef", "gradwire.rpc"),
        ("_torch", "from ..rpc import RRef", "gradwire.rpc"),
        ("rpc", "from gradwire import nn", "gradwire.nn"),
        ("optim", "import gradwire.nn", "gradwire.nn"),
        ("rpc", "from gradwire import status", "gradwire"),
        ("_cli", "from gradwire._compat import install", "gradwire._compat"),
    ],
)
def test_an_import_against_the_layers_is_named(tmp_path, layer, statement, imported):
    files = {f"{layer}/a.py": f"def f():\n {statement}", "nn/__init__.py": ""}
    output = check_python(tmp_path, files, status=1)
    assert output == f"python/gradwire/{layer}/a.py:2: {layer} may not import {imported}\n"


def test_a_new_python_module_needs_a_place(tmp_path):
    assert "_new is not in LAYERS" in check_python(tmp_path, {"_new.py": ""}, status=1)


@pytest.mark.parametrize(
    ("source", "action"),
    [
        ("import torch; torch._C.Future", "use torch._C"),
        ("import torch._dynamo", "use torch._dynamo"),
        ("from torch.utils._pytree import tree_iter", "use torch.utils._pytree.tree_iter"),
        ("from torch import _utils", "use torch._utils"),
        ("sys.modules.get('torch._dynamo.eval_frame')", "use torch._dynamo.eval_frame"),
        ("module._modules", "use module._modules"),
        ("state._metadata = {}", "use state._metadata"),
        ("getattr(state, '_metadata', None)", "use state._metadata"),
        ("def _apply(self, fn): pass", "override _apply"),
        ("import torch; torch.nn.Module.zero_grad = f", "patch torch.nn.Module"),
        ("from torch.nn import Module as M; setattr(M, name, f)", "patch M"),
    ],
)
def test_torchs_internals_are_confined(tmp_path, source, action):
    files = dict.fromkeys(["nn/a.py", "_torch/a.py", "_compat/_redirect.py"], source)
    output = check_python(tmp_path, files, status=1)
    assert output == f"python/gradwire/nn/a.py:1: only _torch may {action}\n"


def test_what_goes_one_way_passes(tmp_path):
    files = {
        "src/api/b.cpp": '#include "base/a.h"\n#include "gradwire/worker.h"\n#include <c10/x.h>',
        "python/gradwire/nn/a.py": "from gradwire.rpc.b import y\ny._handle, torch.__version__",
        "python/gradwire/rpc/b.py": "if TYPE_CHECKING:\n from gradwire.nn import a\n_handle: int",
    }
    assert check(tmp_path, files, status=0) == ""
