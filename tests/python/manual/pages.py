"""Reads the manual: its pages, headings, samples and tables."""

import collections
import dataclasses
import re

from folders import CHECKOUT

_DOCS = sorted(CHECKOUT.glob("docs/**/*.md"))
# A page under docs/ goes by its file's name, and any other by its path.
PAGES = {name: CHECKOUT / name for name in ["README.md", "CHANGELOG.md", "benchmarks/README.md"]}
PAGES |= {path.name: path for path in _DOCS}
assert set(_DOCS) <= set(PAGES.values()), "two pages have one name"

# Their commands install and build, and have tests of their own.
_WITH_SAMPLES_TESTED_ELSEWHERE = ("installing.md", "contributing.md")
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


def prose_in(path):
    return _FENCE.sub("", path.read_text())


def prose(page):
    return prose_in(PAGES[page])


def spans(text):
    """What stands in backquotes."""
    return re.findall(r"`([^`]+)`", text)


def anchors(text):
    """Those of the headings, in order, as GitHub makes them."""
    seen = collections.Counter()
    found = []
    for heading in _HEADING.findall(text):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.append(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def rows(title):
    """The cells of each row, from all tables whose first column has that title."""
    found = []
    for page in PAGES:
        for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
            head, _, *body = [
                [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
            ]
            if head[0] == title:
                found += body
    return found


@dataclasses.dataclass(frozen=True)
class Sample:
    page: str
    name: str
    """Such as "python.md#calls python 2", for the second in that language and section."""
    kind: str
    """The language; or "file" for Python under a file's name, or "output" for a command's."""
    text: str

    @property
    def file_name(self):
        return self.text.splitlines()[0].removeprefix("# ")


def _samples_of(page):
    text = PAGES[page].read_text()
    counts = collections.Counter()
    kind = None
    for fence in _FENCE.finditer(text):
        language, code = fence.groups()
        place = f"{page}#{anchors(_FENCE.sub('', text[: fence.start()]))[-1]} {language}"
        counts[place] += 1
        if language == "python" and re.match(r"# \w+\.py\n", code):
            kind = "file"
        elif language == "text" and kind == "sh":
            kind = "output"
        else:
            kind = language
        yield Sample(page, f"{place} {counts[place]}", kind, code)


SAMPLES = {
    sample.name: sample
    for page in PAGES
    if page not in _WITH_SAMPLES_TESTED_ELSEWHERE
    for sample in _samples_of(page)
}


def samples(*kinds):
    return [sample for sample in SAMPLES.values() if sample.kind in kinds]
