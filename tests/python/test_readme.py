"""The README's first program runs as it says."""

import re
import subprocess
import sys
from pathlib import Path

from jobs import LIMIT, free_port

README = Path(__file__).parents[2] / "README.md"


def test_the_first_program_prints_a_gradient(tmp_path):
    script = tmp_path / "hello.py"
    script.write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = subprocess.run(
        [*torchrun, *loopback, script], capture_output=True, text=True, timeout=LIMIT, check=False
    )
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"tensor\(\[( *-?[\d.e+-]+,?){4}\]\)\n", done.stdout)
