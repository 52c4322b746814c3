"""The command-line options that benchmarks share."""

import argparse

from gradwire._cli import positive


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--rounds", type=positive, default=default, help=f"default: {default}")


def add_transport(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--transport", choices=["auto", "tcp"], default="auto")


def add_no_encrypt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-encrypt", action="store_true", help="torch never encrypts")
