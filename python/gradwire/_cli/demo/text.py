"""Reads a text file, and turns it into numbered words."""

import re
import sys
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer

MAX_CHARACTERS = 8_000_000  # More than a minute of training gets through.
MIN_WORDS = 1_000
MAX_HELD_OUT = 10_000
UNKNOWN = "<unk>"  # Word 0: stands for every word outside the vocabulary.

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# A guess between Windows-1252 and its relatives would garble letters, so only it is listed.
# Without ASCII in the list, the library may prefer Windows-1252 to valid UTF-8.
_ENCODINGS = ["ascii", "cp1252", *_UNICODE]
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\x7f\ufffd]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")
_MARKS = r"!-/:-@\[-^`{-~¡«»¿\u2010-\u205e\u3001-\u3003"
_WORD = re.compile(rf"[^\s{_MARKS}]+(?:'[^\s{_MARKS}]+)*|([{_MARKS}])\1*")


class TextError(Exception):
    """The text cannot be used. The message tells the user why."""


@dataclass(frozen=True)
class Corpus:
    """A text as indices into `vocabulary`. `held_out` is its end, which training never sees."""

    vocabulary: list[str]
    train: list[int]
    held_out: list[int]


def load_corpus(path: Path | None = None, vocabulary_size: int = 3_000) -> Corpus:
    """Loads the file at `path`, or else Python's own reference manual. Raises TextError."""
    words = tokenize(default_text() if path is None else read_text(path))
    if len(words) < MIN_WORDS:
        raise TextError(
            f"{path} is too short: training needs {MIN_WORDS:,} words, and it has {len(words):,}"
        )
    split = len(words) - min(len(words) // 10, MAX_HELD_OUT)
    # Words seen only once stay unknown, so the model learns how often to expect a new word.
    common = Counter(words[:split]).most_common(vocabulary_size - 1)
    vocabulary = [UNKNOWN, *(word for word, count in common if count > 1)]
    if len(vocabulary) == 1:
        raise TextError(f"{path} repeats no word, so there is nothing to learn from it")
    index = {word: number for number, word in enumerate(vocabulary)}
    numbers = [index.get(word, 0) for word in words]
    return Corpus(vocabulary, train=numbers[:split], held_out=numbers[split:])


def default_text() -> str:
    """The prose of `help()`: no tables, code or headings, and no paragraph twice."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(p for p in paragraphs if p.rstrip().endswith((".", ":"))))


def read_text(path: Path) -> str:
    """Returns the file's first MAX_CHARACTERS, with a note if it has more. Raises TextError."""
    try:
        decoded = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS).best()
    except FileNotFoundError:
        raise TextError(f"{path} does not exist") from None
    except IsADirectoryError:
        raise TextError(f"{path} is a directory, not a text file") from None
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    if decoded is None:
        raise TextError(f"{path} is binary, or in an unknown encoding; save it as UTF-8 text")

    whole = str(decoded)
    text = _COLOUR_CODE.sub("", whole[:MAX_CHARACTERS])
    if len(_NOT_TEXT.findall(text)) > len(text) / 50:
        raise TextError(f"{path} is binary, not plain text; unpack it or export it as text")
    text = _INVISIBLE.sub("", _NOT_TEXT.sub(" ", text))
    if not text.strip():
        raise TextError(f"{path} is empty")
    if decoded.encoding == "cp1252":  # Any bytes may pass for it, so this is only a guess.
        print(f"note: reading {path} as Windows-1252", file=sys.stderr)
    if len(whole) > MAX_CHARACTERS:
        print(
            f"note: using the first {MAX_CHARACTERS:,} of the {len(whole):,} characters of {path}",
            file=sys.stderr,
        )
    return text


def tokenize(text: str) -> list[str]:
    """Splits into lower-case words and punctuation marks. A run like `-----` is one mark."""
    text = unicodedata.normalize("NFKC", text).lower().translate(_PLAIN_QUOTES)
    return [match[1] or match[0] for match in _WORD.finditer(text)]


def detokenize(words: list[str]) -> str:
    """Joins words into a line to read."""
    return re.sub(r" (?=[.,;:!?)\]])|(?<=[(\[]) ", "", " ".join(words))
