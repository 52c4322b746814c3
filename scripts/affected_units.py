"""Prints the translation units that hold or include one of the files on the standard input.

Usage: `affected_units.py BUILD_FOLDER`. The largest units come first, each ended by a NUL.
"""

import functools
import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE_PATH = [ROOT / each for each in ("src", "include", "tests/cpp", "tests", "examples")]


@functools.cache
def includes_of(file: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', file.read_text(), re.MULTILINE)
    places = (folder / name for name in names for folder in (file.parent, *INCLUDE_PATH))
    return [place.resolve() for place in places if place.is_file()]


def files_in(unit: Path) -> set[Path]:
    found, waiting = {unit}, [unit]
    while waiting:
        new = set(includes_of(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def main(build: str) -> None:
    changed = {(ROOT / name).resolve() for name in sys.stdin.read().splitlines()}
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    units = {each["file"]: files_in(Path(each["file"]).resolve()) for each in commands}
    for unit in sorted(units, key=lambda unit: -len(units[unit])):
        if units[unit] & changed:
            print(unit, end="\0")


if __name__ == "__main__":
    main(*sys.argv[1:])
