"""`gradwire run` puts this folder on PYTHONPATH, so that each Python below it runs this first."""

import importlib
import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


def _install() -> None:
    # The script may start a Python of another environment, which has no gradwire.
    if importlib.util.find_spec("gradwire") is not None:
        importlib.import_module("gradwire").install()


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        _install()
