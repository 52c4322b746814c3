"""`gradwire doctor`: checks one host, or the links of a whole job."""

import argparse
import sys

from gradwire import rpc
from gradwire._cli.doctor.job import examine_job
from gradwire._cli.doctor.local_checks import examine_host
from gradwire._extension import native


def examine(arguments: argparse.Namespace) -> int:
    """Returns the exit status: 1 if anything does not work."""
    options = rpc.Options(
        init_method=arguments.init_method,
        join_timeout=arguments.join_timeout,
        failure_timeout=arguments.failure_timeout,
        transport=arguments.transport,
        encrypt=arguments.encrypt and not arguments.ucx,
        ucx=arguments.ucx,
    )
    try:
        has_rank = native.launcher() or "rank=" in options.init_method.partition("?")[2]
        return 0 if (examine_job if has_rank else examine_host)(options) else 1
    except RuntimeError as error:
        print(f"gradwire doctor: {error}", file=sys.stderr)
        return 1
