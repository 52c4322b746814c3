"""Lends this Python's torch to a new virtual environment, by writing the given .pth file.

`venv --system-site-packages` would not do: it reaches the base interpreter's packages, and misses
those of a Python that is itself a virtual environment.
"""

import importlib.metadata
import importlib.util
import site
import sys
from pathlib import Path

OLDEST, NEWEST = (2, 10), (2, 14)


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    version = importlib.metadata.version("torch")
    if not OLDEST <= tuple(int(part) for part in version.split(".")[:2]) <= NEWEST:
        print(f"==> Not reusing torch {version}, which gradwire does not support")
        return

    print(f"==> Reusing torch {version} from {sys.prefix}")
    # All package folders are lent, because torch's dependencies may be in any of them. They come
    # after the new environment's own, and pip never changes them.
    candidates = [site.getusersitepackages(), *site.getsitepackages()]
    folders = [folder for folder in sys.path if folder in candidates]
    folders.append(str(Path(spec.origin).parents[1]))
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in dict.fromkeys(folders)]
    Path(sys.argv[1]).write_text("".join(lines))


if __name__ == "__main__":
    main()
