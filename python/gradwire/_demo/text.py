"""Reads a text, however it was saved, and turns it into numbered words."""

import codecs
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 8 << 20  # More than a minute of training gets through.
MIN_WORDS = 1_000
MAX_HELD_OUT = 10_000
UNKNOWN = "<unk>"  # Word 0: stands for every word outside the vocabulary.

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_WINDOWS_1252 = {0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(128, 256)}
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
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
    """Reads up to MAX_BYTES of UTF-8, UTF-16, UTF-32 or Windows-1252. Raises TextError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except FileNotFoundError:
        raise TextError(f"{path} does not exist") from None
    except IsADirectoryError:
        raise TextError(f"{path} is a directory, not a text file") from None
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None

    text = _COLOUR_CODE.sub("", _decode(data))
    if len(_NOT_TEXT.findall(text)) > len(text) / 50:
        raise TextError(f"{path} is binary, not plain text; unpack it or export it as text")
    if len(_NOT_UTF8.findall(text)) > len(text) / 4:
        raise TextError(f"{path} is in an unknown encoding; save it as UTF-8")
    text = _INVISIBLE.sub("", _NOT_TEXT.sub(" ", text.translate(_WINDOWS_1252)))
    if not text.strip():
        raise TextError(f"{path} is empty")
    return text


def _decode(data: bytes) -> str:
    """Decodes `data`, leaving bytes that should be UTF-8, but are not, as lone surrogates."""
    for encoding in _WIDE_ENCODINGS:
        if data.startswith("\ufeff".encode(encoding)):
            return data.decode(encoding, "replace")
    # Without a mark, only the right width and byte order yield spaces and line ends.
    for encoding in _WIDE_ENCODINGS:
        start = data[:4096].decode(encoding, "replace")
        if start.count(" ") + start.count("\n") > len(start) / 100 > start.count("\ufffd"):
            return data.decode(encoding, "replace")
    return data.removeprefix(codecs.BOM_UTF8).decode("utf-8", "surrogateescape")


def tokenize(text: str) -> list[str]:
    """Splits into lower-case words and punctuation marks. A run like `-----` is one mark."""
    text = unicodedata.normalize("NFKC", text).lower().translate(_PLAIN_QUOTES)
    return [match[1] or match[0] for match in _WORD.finditer(text)]


def detokenize(words: list[str]) -> str:
    """Joins words into a line to read."""
    return re.sub(r" (?=[.,;:!?)\]])|(?<=[(\[]) ", "", " ".join(words))
