"""The command-line options that benchmarks share."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--rounds", type=positive, default=default, help=f"default: {default}")


def add_transport(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--transport", choices=["auto", "tcp"], default="auto")


def add_no_encrypt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-encrypt", action="store_true", help="torch never encrypts")
