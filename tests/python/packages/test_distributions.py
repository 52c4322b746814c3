"""The wheel and the sdist of `make dist`. `make test-installs` tries them in empty environments."""

import email
import os
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from building import SERIES, configured, run

import gradwire
from folders import BUILD, CHECKOUT


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    settings = {"VENV": sys.prefix, "BUILD": str(BUILD), "DIST": str(folder)}
    settings["CXX"] = configured("CMAKE_CXX_COMPILER")
    # The build's own, so that nothing is fetched, and ccache has every file.
    settings["OPENSSL_ROOT_DIR"] = str(folder)
    run(CHECKOUT / "scripts" / "dist.sh", env={**os.environ, **settings})
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as archive:
        yield archive


def sources(*folders):
    files = (path for folder in folders for path in (CHECKOUT / folder).rglob("*"))
    return {
        str(path.relative_to(CHECKOUT))
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    info = f"gradwire-{gradwire.__version__}.dist-info/"
    names = {name for name in wheel.namelist() if not name.endswith("/")}
    assert {"gradwire/py.typed", "gradwire/_native.pyi", f"{info}licenses/LICENSE"} <= names
    built = {"gradwire/_built_for.py", f"gradwire/{next(BUILD.glob('python/*/_native*.so')).name}"}
    expected = {name.removeprefix("python/") for name in sources("python/gradwire")} | built
    assert {name for name in names if not name.startswith(info)} == expected


def test_the_wheel_requires_the_torch_that_it_was_built_for(wheel):
    text = wheel.read(f"gradwire-{gradwire.__version__}.dist-info/METADATA")
    metadata = email.message_from_bytes(text)
    assert f"torch=={SERIES}.*" in metadata.get_all("Requires-Dist")
    assert metadata["License-Expression"] == "BSD-3-Clause"


def test_the_extension_names_no_folder_of_the_machine_that_built_it(wheel, tmp_path):
    name = next(name for name in wheel.namelist() if name.endswith(".so"))
    needs = run("readelf", "--dynamic", wheel.extract(name, tmp_path))
    assert "[libtorch_cpu.so]" in needs
    assert re.findall(r"\[.*/.*\]", needs) == []


def test_the_sdist_can_be_built_for_any_torch(dist):
    top = f"gradwire-{gradwire.__version__}/"
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        names = {name.removeprefix(top) for name in archive.getnames()}
        metadata = email.message_from_binary_file(archive.extractfile(f"{top}PKG-INFO"))
    assert sources("cmake", "include", "src", "python", "scripts") <= names
    assert [name for name in names if name.endswith((".so", ".o", ".pyc"))] == []
    assert "requires-dist" in [field.lower() for field in metadata.get_all("Dynamic")]


def test_the_installed_wheel_runs_the_demo(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel.filename)
    # It borrows torch and the other requirements, which would be gigabytes to fetch.
    borrowed = [folder for folder in sys.path if Path(folder).name.endswith("-packages")]
    (next(tmp_path.glob("env/lib/*/site-packages")) / "lent.pth").write_text("\n".join(borrowed))

    options = {"cwd": tmp_path, "env": {"HOME": str(tmp_path)}}
    assert str(tmp_path) in run(python, "-c", "import gradwire; print(gradwire)", **options)
    output = run(tmp_path / "env" / "bin" / "gradwire", "demo", "--seconds", "1", **options)
    assert "perplexity" in output.lower()
