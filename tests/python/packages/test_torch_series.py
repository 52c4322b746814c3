"""Importing gradwire beside another torch says how to mend that."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from building import SERIES, run

import gradwire
from folders import BUILD, CHECKOUT

PIP = [sys.executable, "-m", "pip", "install"]


def add_torch(folder, version):
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text("from .version import __version__")
    (folder / "torch" / "version.py").write_text(f"__version__ = {version!r}")


def install_copy(folder, origin):
    """What pip leaves behind, short of the extension."""
    skipped = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(gradwire.__file__).parent, folder / "gradwire", ignore=skipped)
    (folder / "gradwire-1.dist-info").mkdir()
    if origin:
        (folder / "gradwire-1.dist-info" / "direct_url.json").write_text(json.dumps(origin))


def refusal(folder, statement="import gradwire"):
    """The message, and the commands in it."""
    output = run(sys.executable, "-B", "-c", statement, cwd=folder, succeeds=False)
    message = output.split("\nImportError: ")[1]
    lines = [line.removesuffix(" &&") for line in message.splitlines() if line.startswith("  ")]
    return message, [shlex.split(line) for line in lines]


@pytest.mark.parametrize("statement", ["import gradwire", "import torch, gradwire.rpc"])
@pytest.mark.parametrize("version", ["2.1.0", f"{SERIES}0.0+cpu", "3.0.0a0+git1234"])
def test_a_checkout_is_rebuilt_with_make(tmp_path, statement, version):
    add_torch(tmp_path, version)
    message, commands = refusal(tmp_path, statement)
    assert message.startswith(f"gradwire was built for torch {SERIES}, and this is torch {version}")
    assert commands == [
        ["make", "-C", str(CHECKOUT), "package", f"VENV={sys.prefix}", f"BUILD={BUILD}"],
        [*PIP, f"torch=={SERIES}.*"],
    ]


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///it's; here", "dir_info": {}}, "file:///it's; here"),
        ({"url": "file:///g.tar.gz", "archive_info": {}}, "file:///g.tar.gz"),
        ({"url": "file:///g", "vcs_info": {"vcs": "git", "commit_id": "ab"}}, "git+file:///g@ab"),
        ({"url": "file:///g.whl", "archive_info": {}}, "SOURCE"),
        (None, "SOURCE"),
    ],
)
def test_an_installation_is_rebuilt_from_where_it_came(tmp_path, origin, source):
    add_torch(tmp_path, "2.1.0")
    install_copy(tmp_path, origin)
    _, (_, rebuild, _) = refusal(tmp_path)
    flags = ["--no-build-isolation", "--no-cache-dir", "--force-reinstall", "--no-deps"]
    assert rebuild == [*PIP, *flags, source]


def test_another_patch_release_or_build_is_accepted(tmp_path):
    add_torch(tmp_path, f"{SERIES}.9+cu999")
    output = run(sys.executable, "-c", "import gradwire; print(gradwire.__version__)", cwd=tmp_path)
    assert output == f"{gradwire.__version__}\n"


def test_a_build_of_torch_with_another_pybind11_is_refused(tmp_path):
    add_torch(tmp_path, f"{SERIES}.0")
    install_copy(tmp_path, {"url": "file:///g", "dir_info": {}})
    (tmp_path / "gradwire" / "_native.py").write_text("shares_types_with_torch = lambda: False")
    message, (_, rebuild) = refusal(tmp_path, "import gradwire._extension")
    assert message.startswith("gradwire was built for a torch with another pybind11")
    assert rebuild[-1] == "file:///g"


def test_the_source_folder_says_that_it_is_not_built():
    message, _ = refusal(CHECKOUT / "python")
    assert "is gradwire's source, which has no extension" in message
