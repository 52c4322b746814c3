"""The README's first program runs as it says."""

import re
import subprocess
import sys
from pathlib import Path

from jobs import LIMIT

README = Path(__file__).parents[2] / "README.md"


def test_the_first_program_prints_a_gradient(tmp_path):
    script = tmp_path / "hello.py"
    script.write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])
    # torchrun, but with its store on loopback and not on every interface.
    torchrun = [sys.executable, "-m", "gradwire.cli._torchrun", "2", sys.executable]
    done = subprocess.run(
        [*torchrun, script], capture_output=True, text=True, timeout=LIMIT, check=False
    )
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"tensor\(\[( *-?[\d.e+-]+,?){4}\]\)\n", done.stdout)
