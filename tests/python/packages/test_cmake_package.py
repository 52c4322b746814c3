"""`cmake --install` gives a package that the manual's project builds with."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from building import SERIES, configured, run

from folders import BUILD, CHECKOUT
from jobs import free_url


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved, as a system's packages are."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "other place")


def project_of_the_manual():
    manual = (CHECKOUT / "docs" / "guide" / "installing.md").read_text()
    return re.search(r"```cmake\n(.*?)```", manual, re.DOTALL)[1]


def configure(folder, prefix, *options, succeeds=True):
    (folder / "CMakeLists.txt").write_text(project_of_the_manual())
    shutil.copy(Path(__file__).with_name("main.cpp"), folder)
    options += (
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DCMAKE_CXX_COMPILER={configured('CMAKE_CXX_COMPILER')}",
        "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON",
    )
    output = run("cmake", "-G", "Ninja", "-B", "build", *options, cwd=folder, succeeds=succeeds)
    return " ".join(output.split())


def test_a_separate_project_trains_with_no_python(tmp_path, prefix):
    configure(tmp_path, prefix)
    commands = run("cmake", "--build", tmp_path / "build", "--verbose")
    assert str(CHECKOUT / "include") not in commands
    assert str(CHECKOUT / "src") not in commands

    environment = {name: os.environ[name] for name in ("GRADWIRE_KEY", "OMP_NUM_THREADS")}
    output = run(tmp_path / "build" / "trainer", free_url(), env=environment)
    assert output.startswith("gradient 6\nerror from server\n")
    loaded = {Path(path) for path in re.findall(r" (/.*)", output)}
    assert [prefix in path.parents for path in loaded if "libgradwire" in path.name] == [True]
    assert [path for path in loaded if "python" in path.name] == []


def fake_libtorch(folder, series):
    for name in ("include/torch/csrc/autograd/engine.h", "lib/libc10.so", "lib/libtorch_cpu.so"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    major, minor = series.split(".")
    (folder / "include/torch/csrc/api/include").mkdir(parents=True)
    (folder / "include/torch/headeronly").mkdir()
    (folder / "include/torch/headeronly/version.h").write_text(
        f"#define TORCH_VERSION_MAJOR {major}\n#define TORCH_VERSION_MINOR {minor}\n"
    )
    return folder


def test_another_libtorch_is_refused(tmp_path, prefix):
    other = fake_libtorch(tmp_path / "libtorch", "2.1")
    output = configure(tmp_path, prefix, f"-DTORCH_ROOT={other}", succeeds=False)
    assert f"built for libtorch {SERIES}, not 2.1. Set TORCH_ROOT" in output


def test_condas_torch_is_linked_where_its_libraries_lie(tmp_path, prefix):
    package = fake_libtorch(tmp_path / "package", SERIES)
    real = tmp_path / "lib"
    real.mkdir()
    for name in ("libc10.so", "libtorch_cpu.so", "libstdc++.so.6"):
        shutil.copy(BUILD / "libgradwire.so", real / name)  # CMake looks for a soname in it
    for link in list((package / "lib").iterdir()):
        link.unlink()
        link.symlink_to(real / link.name)
    configure(tmp_path, prefix, f"-DTORCH_ROOT={package}")
    commands = run("ninja", "-C", tmp_path / "build", "-t", "commands", "trainer")
    assert {str(library) for library in real.iterdir()} <= set(shlex.split(commands))


def test_a_folder_without_libtorch_is_named(tmp_path, prefix):
    output = configure(tmp_path, prefix, f"-DTORCH_ROOT={tmp_path}", succeeds=False)
    assert f"There is no libtorch in {tmp_path}." in output


def test_as_a_subdirectory_it_leaves_the_projects_own_flags_alone(tmp_path):
    (tmp_path / "gradwire").symlink_to(CHECKOUT)
    shutil.copy(Path(__file__).with_name("main.cpp"), tmp_path)
    project = re.sub(r"find_package\(.*", "add_subdirectory(gradwire)", project_of_the_manual())
    (tmp_path / "CMakeLists.txt").write_text(project)
    options = ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    run("cmake", "-G", "Ninja", "-B", "build", *options, cwd=tmp_path)
    entries = json.loads((tmp_path / "build" / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).name: entry["command"] for entry in entries}
    assert "-O2" in commands["unity_in_src_cluster_cxx.cxx"]
    assert re.findall(r"-O\d|-DNDEBUG|-Wall", commands["main.cpp"]) == []
    run(*shlex.split(commands["main.cpp"]), "-fsyntax-only", cwd=tmp_path / "build")


def symbols(library, *options, kinds=r"\w"):
    listing = run("nm", "--defined-only", "--demangle", *options, library)
    return set(re.findall(rf"^\w+ {kinds} (.*)", listing, re.MULTILINE))


def is_declared(symbol, headers):
    """Whether the public headers define its class, if it has one, and declare its function."""
    name = re.sub(r"^(typeinfo|typeinfo name|vtable) for |\[abi:\w+\]", "", symbol).split("(")[0]
    if instance := re.fullmatch(r".+? (gradwire::[\w:]+)<(.+)>", name):  # of a function template
        arguments = re.findall(r"gradwire::[\w:]+", instance[2])
        return all(is_declared(each, headers) for each in (f"{instance[1]}()", *arguments))
    if not (found := re.fullmatch(r"gradwire::(?:detail::)?([^:]+)(?:::([^:]+))?", name)):
        return False
    outer, member = found.groups()
    if member is None and "(" in symbol:
        return re.search(rf"^(?![ /]).* {re.escape(outer)}\(", headers, re.MULTILINE) is not None
    body = re.search(rf"^(class|struct) (\w+ )?{outer}\b[^;]*{{(?s:.*?)^}};", headers, re.MULTILINE)
    # A class has the last three without naming them.
    implied = (None, outer, f"~{outer}", "operator=")
    return body is not None and (member in implied or f"{member}(" in body[0])


@pytest.fixture(scope="module")
def headers(prefix):
    return "".join(path.read_text() for path in (prefix / "include").rglob("*.h"))


@pytest.fixture(scope="module")
def exported(prefix):
    return symbols(next(prefix.rglob("libgradwire.so")), "--dynamic")


def test_only_the_public_api_is_exported(exported, headers):
    assert "gradwire::Worker::join()" in exported
    assert {symbol for symbol in exported if not is_declared(symbol, headers)} == set()


def test_all_of_the_public_api_is_exported(exported, headers):
    defined = symbols(BUILD / "libgradwire_core.a", kinds="T")
    public = {symbol for symbol in defined if is_declared(symbol, headers)}
    assert "gradwire::Worker::join()" in public
    assert public - exported == set()
