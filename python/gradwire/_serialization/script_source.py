"""Reads ahead in the running script, for the definitions that follow `init_rpc`."""

import ast
import linecache
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_WAYS_OUT = {"exit", "_exit", "quit", "shutdown", "SystemExit"}

_forked = False


def later_definitions() -> Iterator[str]:
    """The functions and classes that every worker that runs this script goes on to define."""
    if _forked or multiprocessing.parent_process() is not None:
        return  # it ends with its target
    namespace = vars(sys.modules["__main__"])
    stack = traceback.walk_stack(sys._getframe())
    lines = [n for f, n in stack if f.f_globals is namespace and f.f_code.co_name == "<module>"]
    try:
        line = lines[-1]
        script = ast.parse("".join(linecache.getlines(namespace["__file__"], namespace)))
    except (LookupError, TypeError, SyntaxError, ValueError):  # another thread, or no source
        return
    for statement in _statements_of(script):
        if (statement.end_lineno or 0) < line:
            continue
        if isinstance(statement, _DEFINITIONS):
            yield statement.name
        elif _may_leave(statement) or (statement.lineno <= line and hasattr(statement, "body")):
            return  # this worker may have a role that ends here


def _statements_of(script: ast.Module) -> Iterator[ast.stmt]:
    for statement in script.body:
        if (
            isinstance(statement, ast.If)
            and ast.unparse(statement.test) == "__name__ == '__main__'"
        ):
            yield from statement.body
        else:
            yield statement


def _may_leave(statement: ast.stmt) -> bool:
    names = (getattr(node, "id", getattr(node, "attr", None)) for node in ast.walk(statement))
    return not _WAYS_OUT.isdisjoint(names)


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)
