"""Each message that the manual quotes is one that gradwire's sources can give."""

import ast
import functools
import re

import pytest
from pages import rows, spans

from folders import CHECKOUT

MESSAGES = [message for row in rows("Message") for message in spans(row[0])]

_LITERAL = r'"((?:[^"\\\n]|\\.)*)"'
# Comments and characters are matched only so that a quote inside them starts no string.
_CPP_TOKEN = re.compile(rf"//.*|'(?:[^'\\]|\\.)'|((?:{_LITERAL}\s*)+)")


def cpp_strings(code):
    """With adjacent literals joined, as the compiler does."""
    return ["".join(re.findall(_LITERAL, token[1] or "")) for token in _CPP_TOKEN.finditer(code)]


def python_strings(code):
    """Without the docstrings."""
    nodes = list(ast.walk(ast.parse(code)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    return [str(node.value) for node in constants if node not in docstrings]


@functools.cache
def strings_of_each_source():
    readers = {".h": cpp_strings, ".cpp": cpp_strings, ".py": python_strings}
    paths = [path for top in ("include", "python", "src") for path in (CHECKOUT / top).rglob("*")]
    return [
        "\n".join(readers[path.suffix](path.read_text()))
        for path in paths
        if path.suffix in readers
    ]


def is_in_a_source(message):
    """All its fixed parts must be in the strings of one file."""
    parts = [part.strip() for part in message.split("...")]
    return any(all(part in strings for part in parts) for strings in strings_of_each_source())


@pytest.mark.parametrize("message", MESSAGES)
def test_the_message_is_in_a_source(message):
    assert is_in_a_source(message)


def test_the_page_is_read_and_an_invented_message_is_not_found():
    assert "Contexts cannot be nested" in MESSAGES
    assert not is_in_a_source("Contexts cannot be ... knitted")


def test_comments_hold_no_messages():
    assert "".join(cpp_strings('// "no"\nf(\'"\', "a "\n  "b");')) == "a b"
    assert python_strings('"""no"""\nf("a " "b")  # "no"') == ["a b"]
