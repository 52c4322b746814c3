"""Lends this Python's torch to a new virtual environment: `share_torch.py RANGE FILE.pth`.

`venv --system-site-packages` would not do: it reaches the base interpreter's packages, and misses
those of a Python that is itself a virtual environment.
"""

import importlib.metadata
import importlib.util
import re
import site
import sys
from pathlib import Path


def series_in(text: str) -> list[tuple[int, int]]:
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d+)", text)]


def main(supported: str, path_file: str) -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    version = importlib.metadata.version("torch")
    oldest, too_new = series_in(supported)
    if not oldest <= series_in(version)[0] < too_new:
        print(f"==> Not reusing torch {version}: gradwire needs {supported}")
        return

    print(f"==> Reusing torch {version} from {sys.prefix}")
    # All package folders are lent, because torch's dependencies may be in any of them. They come
    # after the new environment's own, and pip never changes them.
    candidates = [site.getusersitepackages(), *site.getsitepackages()]
    folders = [folder for folder in sys.path if folder in candidates]
    folders.append(str(Path(spec.origin).parents[1]))
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in dict.fromkeys(folders)]
    Path(path_file).write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
