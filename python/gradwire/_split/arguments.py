"""Checks of the arguments that several functions take."""

import numbers


def positive(what: str, number: int) -> int:
    if not isinstance(number, numbers.Integral) or isinstance(number, bool):
        raise TypeError(f"{what} must be an integer, not {number!r}")
    if number < 1:
        raise ValueError(f"{what} must be at least 1, not {number}")
    return int(number)
