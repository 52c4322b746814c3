"""The storages of a model, each with the tensors that lie in it."""

import dataclasses
from collections.abc import Iterator

import torch
from torch.nn import Module, Parameter

from gradwire._extension import native
from gradwire._torch.remote_tensor import RemoteTensor, is_dense_on_cpu


@dataclasses.dataclass(eq=False)
class Storage:
    """What moves as one: a parameter or a buffer, with everything that is tied to it."""

    size: int
    # By their full names. Several names may have one tensor.
    tensors: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # Plain attributes of modules that are views of it.
    aliases: list[torch.Tensor] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return next(iter(self.tensors))

    @property
    def tensor(self) -> torch.Tensor:
        return self.tensors[self.name]

    @property
    def module(self) -> str | None:
        """What traces and errors call the operators on it, if it is a parameter."""
        return self.name.rpartition(".")[0] or self.name if self.is_parameter else None

    @property
    def is_parameter(self) -> bool:
        return any(isinstance(each, Parameter) for each in self.tensors.values())

    @property
    def owner(self) -> str | None:
        return native.owner_of(self.tensor)


def storages_of(model: Module) -> dict[str, Storage]:
    """By the name of each parameter and buffer, in the order of the modules."""
    by_key: dict[int, Storage] = {}
    by_name = {}
    for name, tensor in _named_tensors(model):
        if obstacle_to_moving(tensor) is None:
            key, size, _ = native.describe_storage(tensor)
        else:
            is_sized = tensor.is_meta and not torch.nn.parameter.is_lazy(tensor)
            key, size = id(tensor), tensor.nbytes if is_sized else 0
        by_name[name] = by_key.setdefault(key, Storage(size))
        by_name[name].tensors[name] = tensor
    for module in model.modules():
        for tensor in plain_attributes(module):
            if storage := by_key.get(native.describe_storage(tensor)[0]):
                storage.aliases.append(tensor)
    return by_name


def obstacle_to_moving(tensor: torch.Tensor) -> str | None:
    """Completes the sentence "it ...", and names the way out if there is one."""
    if torch.nn.parameter.is_lazy(tensor):
        return "is lazy; run the model once first"
    if type(tensor) not in (torch.Tensor, Parameter, RemoteTensor):
        return f"is a {type(tensor).__name__}, and only plain tensors and parameters can move"
    if tensor.is_meta:
        return "is on the meta device and has no values; give split a checkpoint"
    if not tensor.is_cpu:
        return f"is on {tensor.device}, and only CPU tensors can move; call cpu() first"
    if not is_dense_on_cpu(tensor):
        return "is sparse, nested or quantized, and only dense tensors can move"
    return None


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def own_tensors(module: Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(prefix, recurse=False, remove_duplicate=False)
    yield from module.named_buffers(prefix, recurse=False, remove_duplicate=False)


def _named_tensors(model: Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        yield from own_tensors(module, prefix)


def plain_attributes(module: Module) -> Iterator[torch.Tensor]:
    for value in vars(module).values():
        for each in value if isinstance(value, (list, tuple)) else (value,):
            if type(each) in (torch.Tensor, RemoteTensor) and is_dense_on_cpu(each):
                yield each
