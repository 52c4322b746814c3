"""Refuses a torch that the extension was not built for.

libtorch has no stable ABI. Beside the wrong one the extension fails with an undefined symbol, or
loads and corrupts memory.
"""

import importlib.util
import os
import re
import sys


def check_torch_series() -> None:
    """Raises ImportError. Imports neither torch nor anything slow unless it does."""
    try:
        from gradwire._built_for import TORCH_SERIES
    except ModuleNotFoundError:
        raise ImportError(
            f"{os.path.dirname(__file__)} is gradwire's source, which has no extension. "
            "Install it with pip, or run `make package` and use .venv/bin/python."
        ) from None
    version = _torch_version()
    if version is not None and version.split(".")[:2] != TORCH_SERIES.split("."):
        raise ImportError(
            f"gradwire was built for torch {TORCH_SERIES}, and this is torch {version}. "
            f"{_how_to_rebuild()}\n"
            f"Or go back to that torch:\n  {_pip_install(f'torch=={TORCH_SERIES}.*')}"
        )


def other_build_error() -> ImportError:
    return ImportError(
        "gradwire was built for a torch with another pybind11 than this one has, as when one is "
        f"from PyPI and the other from conda-forge. {_how_to_rebuild()}"
    )


def _torch_version() -> str | None:
    if version := getattr(sys.modules.get("torch"), "__version__", None):
        return str(version)
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "version.py")) as file:
            found = re.search(r"^__version__\b.*?['\"](.+?)['\"]", file.read(), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def _how_to_rebuild() -> str:
    import shlex
    from pathlib import Path

    here = Path(__file__)
    if here.is_symlink() and (here.parents[2] / "CMakeCache.txt").exists():
        make = ["make", "-C", str(here.resolve().parents[2]), "package"]
        folders = [f"VENV={sys.prefix}", f"BUILD={here.parents[2]}"]
        return f"Rebuild it:\n  {shlex.join([*make, *folders])}"
    source = _source()
    flags = ["--no-build-isolation", "--no-cache-dir", "--force-reinstall", "--no-deps"]
    where = "" if source else ", with the folder, sdist or git URL of gradwire as SOURCE"
    return (
        f"Rebuild it{where}:\n"
        f"  {_pip_install('scikit-build-core>=1.0', 'pybind11>=3', 'cmake', 'ninja')}"
        f" &&\n  {_pip_install(*flags, source or 'SOURCE')}"
    )


def _source() -> str | None:
    """What pip built this from (PEP 610). None if it came as a wheel."""
    import importlib.metadata
    import json

    try:
        origin = json.loads(
            importlib.metadata.distribution("gradwire").read_text("direct_url.json") or ""
        )
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None
    url: str = origin["url"]
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return None if url.endswith(".whl") else url


def _pip_install(*arguments: str) -> str:
    import shlex

    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
