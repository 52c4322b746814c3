"""Text to learn from."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor


def read_text(path: Path | None) -> str:
    """A file in UTF-8, or by default the manual that comes with Python."""
    return path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())


def passages(tokens: Tensor, count: int, length: int) -> Tensor:
    """A random batch, [count, length]."""
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, but a passage needs {length}")
    windows = tokens.unfold(0, length, 1)
    return windows[torch.randint(len(windows), (count,))]
