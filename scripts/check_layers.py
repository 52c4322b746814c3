"""Checks that the layers depend one way: `check_layers.py [ROOT]`.

A C++ folder may include only what LAYERS and LIBRARIES allow it. python_layers.py has the rules
for the Python package.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from python_layers import python_faults

# Lowest first. A folder may include itself and the rows before its own. A subfolder that is not
# listed counts as its parent.
LAYERS = [
    ["src/base"],
    ["src/os"],
    ["src/transport"],
    ["src/transport/stream"],
    ["src/transport/shm", "src/transport/tcp", "src/transport/ucx"],
    ["src/transport/connection"],
    ["src/protocol"],
    ["src/cluster"],
    ["src/cluster/rendezvous"],
    ["src/torch_internals"],
    ["src/device"],
    ["src/wire"],
    ["src/rpc"],
    ["src/rref", "src/autograd", "src/remote_tensor"],
    ["src/optim"],
    ["src/observe"],
    ["src/runtime"],
    ["src/api"],
    ["python/bindings"],
]
HEIGHTS = {folder: height for height, row in enumerate(LAYERS) for folder in row}
# The public headers include only each other. Most belong to src/api, which implements them.
PUBLIC = "include/gradwire"
LOWER_PUBLIC_HEADERS = {
    "error.h": "src/base",
    "value.h": "src/wire",
    "status.h": "src/observe",
    "options.h": "src/runtime",
    "box.h": "src/runtime",
}
INCLUDE_PATH = [Path("src"), Path("include")]

_WITH_TORCH = {
    PUBLIC,
    *(folder for row in LAYERS[HEIGHTS["src/torch_internals"] :] for folder in row),
}
# The first pattern that matches a header says who may include it.
LIBRARIES = {
    r"torch/csrc/distributed/(rpc|autograd)/": set(),  # gradwire must outlive them
    r"torch/csrc/distributed/c10d/\w*Store|torch/version\.h": {"src/cluster/rendezvous"},
    r"Python\.h|pybind11/|torch/(python|extension)\.h|torch/.*(python|pybind)": {"python/bindings"},
    r"(torch|ATen|c10)/": _WITH_TORCH,
    r"asio": {"src/os"},
    r"uc[ps]/": {"src/transport/ucx"},
    r"openssl/": {"src/transport", "src/transport/tcp"},
    r"msgpack": {"src/wire"},
}


# torch's private API, which only a folder named torch_internals may use.
PRIVATE_TORCH_NAMES = re.compile(
    r"\bunsafe(Get|Release)\w+|\bat::(\w+::)*_\w+|(?:(?<=\.)|(?<=->))_[a-z]\w*(?=\()"
    r"|\b(at|c10|autograd)::(detail|impl)\b|\btorch::jit\b|\bTHP\w+|\bget_current_graph_task\w*"
    r"|\b(Engine|GraphTask|AccumulateGrad|AutogradState|AnomalyMode)\b"
)
PRIVATE_TORCH_HEADERS = re.compile(
    r"(ATen|c10)/(.*/)?(impl/|detail/|_)"
    r"|torch/csrc/(?!api/|distributed/c10d/\w*Store|autograd/(function|edge|variable)\.h)"
)
CPP_COMMENT_OR_LITERAL = re.compile(r"""//.*|/\*(?s:.*?)\*/|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])'""")


def folder_of(path: Path) -> str:
    subfolder = "/".join(path.parts[:3])
    return subfolder if subfolder in HEIGHTS else "/".join(path.parts[:2])


def may_include(folder: str, header: Path) -> bool:
    other = folder_of(header)
    if other == folder:
        return True
    if other == PUBLIC:
        other = LOWER_PUBLIC_HEADERS.get(header.name, "src/api")
    if folder == PUBLIC or other not in HEIGHTS:
        return False
    return other == folder or HEIGHTS[other] < HEIGHTS[folder]


def may_use_library(folder: str, header: str) -> bool:
    return next((folder in who for name, who in LIBRARIES.items() if re.match(name, header)), True)


def private_torch_faults(file: Path) -> Iterator[str]:
    if "torch_internals" in file.parts:
        return
    code = CPP_COMMENT_OR_LITERAL.sub(lambda found: "\n" * found[0].count("\n"), file.read_text())
    for number, line in enumerate(code.splitlines(), 1):
        if found := PRIVATE_TORCH_NAMES.search(line):
            yield f"{file}:{number}: {found[0]} is private to torch: wrap it in torch_internals"


def include_faults() -> Iterator[str]:
    files = [file for top in ("include", "src", "python") for file in Path(top).rglob("*")]
    for file in sorted(file for file in files if file.suffix in (".h", ".cpp")):
        folder = folder_of(file)
        if folder != PUBLIC and folder not in HEIGHTS:
            yield f"{file}: {folder} is not in LAYERS"
            continue
        yield from private_torch_faults(file)
        for number, line in enumerate(file.read_text().splitlines(), 1):
            if not (found := re.match(r'\s*#\s*include\s*[<"](.+?)[>"]', line)):
                continue
            places = (Path(os.path.normpath(at / found[1])) for at in (file.parent, *INCLUDE_PATH))
            own = next((place for place in places if place.is_file()), None)
            if not (may_include(folder, own) if own else may_use_library(folder, found[1])):
                yield f"{file}:{number}: {folder} may not include {found[1]}"
            elif PRIVATE_TORCH_HEADERS.match(found[1]) and "torch_internals" not in file.parts:
                yield f"{file}:{number}: {found[1]} is private to torch: wrap it in torch_internals"


def main(root: str = ".") -> None:
    os.chdir(root)
    if faults := [*include_faults(), *python_faults()]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
