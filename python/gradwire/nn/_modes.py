"""The grad and inference modes of a RemoteModule's caller, as a value that can travel.

Any call carries autocast, and inside an autograd context the grad mode. A module's forward follows
its caller's grad and inference modes everywhere.
"""

import contextlib
from collections.abc import Iterator

import torch

# Whether grad mode is on, and whether inference mode is.
Modes = tuple[bool, bool]


def current_modes() -> Modes | None:
    """None if they are those of a new thread."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return None if grad and not inference else (grad, inference)


@contextlib.contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    grad, inference = modes
    inferring = torch.inference_mode() if inference else contextlib.nullcontext()
    with inferring, torch.set_grad_enabled(grad):
        yield
