"""Makes a wheel require the minor version of torch that it is built with.

These are the hooks of a provider of dynamic metadata, which pyproject.toml names.
"""

import importlib.metadata
from collections.abc import Mapping


def dynamic_metadata(settings: Mapping[str, list[str]], project: object) -> dict[str, list[str]]:
    try:
        major, minor = importlib.metadata.version("torch").split(".")[:2]
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "error: gradwire is built against torch, and this environment has none. "
            "Install it first, or leave out --no-build-isolation."
        ) from None
    return {"dependencies": [f"torch=={major}.{minor}.*", *settings["others"]]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    """An sdist must not promise the torch that it happened to be packed beside."""
    return {"dependencies": True}
