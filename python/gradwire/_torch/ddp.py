"""The private fields of DistributedDataParallel."""

from typing import Any

import torch


def replicated_parameters(sink: Any) -> list[torch.Tensor]:
    """The parameters that DDP may write, given the node that it puts behind its outputs."""
    module = sink.ddp_weakref()
    return [] if module is None else [p for p in module._module_parameters if p.requires_grad]
