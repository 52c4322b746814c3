"""The text reader of the demo."""

import gzip
import random
import struct
import unicodedata

import pytest

from gradwire._cli.demo import text
from gradwire._cli.demo.text import TextError, detokenize, load_corpus, read_text, tokenize

LINE = "“It’s a naïve café,” she said – for 5 €.\n"
WORDS = ['"', "it's", "a", "naïve", "café", ",", '"', "she", "said", "–", "for", "5", "€", "."]


@pytest.fixture
def save(tmp_path):
    def write(data):
        path = tmp_path / "a 'text'.txt"
        path.write_bytes(data)
        return path

    return write


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_each_encoding_gives_the_same_words(save, encoding, capsys):
    data = (LINE.replace("\n", "\r\n") * 100).encode(encoding)
    assert tokenize(read_text(save(data))) == WORDS * 100
    assert ("as Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


def test_a_rare_sign_in_utf_8_is_not_taken_for_two_letters(save):
    content = '  std::printf("\\nA call takes %.2f× a futex round trip.\\n", call / trip);\n'
    assert read_text(save(content.encode())) == content


def test_stray_control_characters_are_not_words(save):
    assert tokenize(read_text(save(LINE.encode() * 5 + b"\x00\x1a"))) == WORDS * 5


def test_terminal_colours_are_not_words(save):
    assert tokenize(read_text(save(f"\x1b[1;31m{LINE}\x1b[0m".encode()))) == WORDS


def test_decomposed_accents_and_no_break_spaces():
    assert tokenize(unicodedata.normalize("NFD", LINE).replace(" ", "\xa0")) == WORDS


def test_a_run_of_one_mark_is_one_word():
    assert tokenize("Title\n=====\n__init__()") == ["title", "=", "__init__", "(", ")"]


def test_detokenize_attaches_punctuation():
    assert detokenize(tokenize("Well, it's (nearly) done.")) == "well, it's (nearly) done."


def test_a_long_file_is_cut_short_with_a_note(save, monkeypatch, capsys):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 10 * len(LINE))
    assert tokenize(read_text(save(LINE.encode() * 10))) == WORDS * 10
    assert capsys.readouterr().err == ""
    assert tokenize(read_text(save(LINE.encode() * 11))) == WORDS * 10
    assert "using the first 410 of the 451 characters" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b" \r\n\t\n", "is empty", id="blank"),
        pytest.param(b"\xef\xbb\xbf", "is empty", id="utf-8 mark"),
        pytest.param(b"\xff\xfe", "is empty", id="utf-16 mark"),
        pytest.param(b"just three words", "needs 1,000 words, and it has 3", id="short"),
        pytest.param(" ".join(map(str, range(2000))).encode(), "repeats no word", id="word list"),
        pytest.param(bytes(10_000), "is binary", id="zeros"),
        pytest.param(random.Random(0).randbytes(10_000), "is binary", id="random"),
        pytest.param(struct.pack("<5000h", *[*range(50)] * 100), "is binary", id="integers"),
        pytest.param(gzip.compress(text.default_text().encode()), "is binary", id="gzip"),
        pytest.param("все семьи ".encode("cp1251") * 999, "save it as UTF-8", id="cp1251"),
    ],
)
def test_an_unusable_file_is_named_with_the_reason(save, data, reason):
    path = save(data)
    with pytest.raises(TextError, match=reason) as raised:
        load_corpus(path)
    assert str(path) in str(raised.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(TextError, match="absent.txt does not exist"):
        load_corpus(tmp_path / "absent.txt")


def test_a_directory(tmp_path):
    with pytest.raises(TextError, match="is a directory"):
        load_corpus(tmp_path)


def test_a_path_that_cannot_be_opened(save):
    with pytest.raises(TextError, match="cannot read"):
        load_corpus(save(b"") / "inside.txt")


def test_the_vocabulary_owes_nothing_to_the_held_out_words(save):
    corpus = load_corpus(save(b"once " + b"a b a " * 300 + b"late " * 100))
    assert corpus.vocabulary == [text.UNKNOWN, "a", "b"]
    assert corpus.train == [0] + [1, 2, 1] * 300
    assert corpus.held_out == [0] * 100


def test_the_default_text_is_enough_to_train_on():
    corpus = load_corpus(vocabulary_size=1000)
    assert len(corpus.vocabulary) == 1000
    assert "the" in corpus.vocabulary[:10]
    assert len(corpus.train) > 30_000
    assert 3_000 < len(corpus.held_out) <= text.MAX_HELD_OUT
