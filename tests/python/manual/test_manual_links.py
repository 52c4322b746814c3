"""What the manual points to exists."""

import re

import pytest
from pages import PAGES, anchors, prose, prose_in, spans

from folders import CHECKOUT

each_page = pytest.mark.parametrize("page", PAGES)


def targets(page):
    return re.findall(r"\]\(([^)]+)\)", prose(page))


def resolves(page, target):
    name, _, anchor = target.partition("#")
    path = PAGES[page].parent / name if name else PAGES[page]
    return path.exists() and (not anchor or anchor in anchors(prose_in(path)))


@each_page
def test_links_and_anchors_resolve(page):
    inside = [target for target in targets(page) if not target.startswith("https://")]
    assert [target for target in inside if not resolves(page, target)] == []


@each_page
def test_the_files_that_it_names_exist(page):
    path = re.compile(r"(benchmarks|docs|examples|include|python|scripts|src|tests)/[\w./-]+")
    named = filter(path.fullmatch, spans(prose(page)))
    assert [name for name in named if not (CHECKOUT / name).exists()] == []


@each_page
def test_the_targets_and_benchmarks_that_it_names_exist(page):
    code = PAGES[page].read_text()
    known = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^|&& )make ([a-z-]+)", code, re.MULTILINE)) <= set(known)
    benchmarks = {path.stem for path in CHECKOUT.glob("benchmarks/*")}
    assert set(re.findall(r"make bench WHAT=(\w+)", code)) <= benchmarks


def test_the_readme_lists_every_page():
    listed = {CHECKOUT / target for target in [*targets("README.md"), "README.md"]}
    assert set(PAGES.values()) <= listed


def test_the_pages_that_the_sources_name_exist():
    named = {
        name
        for folder in ("benchmarks", "examples", "include", "python", "scripts", "src", "tests")
        for path in (CHECKOUT / folder).rglob("*")
        if path.suffix in (".h", ".cpp", ".py", ".sh")
        for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())
    }
    assert "docs/internals/protocol.md" in named
    assert [name for name in named if not (CHECKOUT / name).exists()] == []
