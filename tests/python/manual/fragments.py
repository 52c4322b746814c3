"""Runs the manual's fragments of Python as parts of one program, in a process of a job."""

import os
import sys
import types

from pages import SAMPLES

from jobs import free_port, run_processes

IMPORTS = SAMPLES["python.md#python-api python 1"]


class Program(types.ModuleType):
    """A module that begins with the imports that the manual assumes. Workers can import it."""

    def __init__(self, name="program", **setting):
        super().__init__(name)
        sys.modules[name] = self
        self.run(IMPORTS, **setting)

    def run(self, sample, **setting):
        vars(self).update(setting)
        exec(compile(sample.text, sample.name, "exec"), vars(self))
        return self


def launcher_variables(world_size):
    """For each rank, what a launcher sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": world_size}
    return [
        {name: str(value) for name, value in {**shared, "RANK": rank}.items()}
        for rank in range(world_size)
    ]


def launch(*bodies):
    """Runs each function as one rank under a launcher. They join and leave by themselves."""
    variables = launcher_variables(len(bodies))

    def body(rank):
        os.environ.update(variables[rank])
        bodies[rank]()

    run_processes(len(bodies), body)
