"""Gives the tensors of a model, which may be on the meta device, the values of a checkpoint."""

import collections
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradwire._extension import native
from gradwire._split.inventory import Storage, join_names
from gradwire._split.shard_files import read_files
from gradwire._split.weights import Weight, check_shape, list_names, weights_in
from gradwire._torch.remote_tensor import empty_on, make_remote


class Materializer:
    """Checks a model against a checkpoint when it is made, and changes the model in `run`."""

    def __init__(self, model: Module, storages: dict[str, Storage], folder: Path) -> None:
        self._model = model
        weights = _by_model_names(model, weights_in(folder), storages)
        saved = model.state_dict(keep_vars=True).keys()
        self._sources: dict[Storage, list[Weight]] = {}
        left_out: list[Storage] = []
        for storage in dict.fromkeys(storages.values()):
            if len(set(map(id, storage.tensors.values()))) > 1 or storage.aliases:
                raise ValueError(
                    f"cannot load '{storage.name}', since other tensors are views of its memory. "
                    "Load the model in the usual way, and split it without a checkpoint"
                )
            if sources := [weights[name] for name in storage.tensors if name in weights]:
                for source in sources:
                    check_shape(storage.name, storage.tensor.shape, source)
                self._sources[storage] = sources
            else:
                left_out.append(storage)
        if missing := [each.name for each in left_out if each.tensors.keys() & saved]:
            raise ValueError(
                f"the checkpoint in {folder} lacks {list_names(missing)}. If from_pretrained() "
                "renames or initializes them, write the model that it gives with gradwire.save()"
            )
        if unused := sorted(weights.keys() - storages.keys()):
            logging.getLogger("gradwire").warning(
                "the model has no place for %s of the checkpoint in %s", list_names(unused), folder
            )
        self._computed = _computed_tensors(model, [it for it in left_out if it.tensor.is_meta])

    def run(self, owners: Mapping[Storage, str]) -> None:
        """The model changes only once every tensor has been read."""
        loaded: dict[Storage, torch.Tensor] = {}
        repeats = []
        files = collections.defaultdict[Path, dict[str, torch.Tensor]](dict)
        for storage, sources in self._sources.items():
            dtype = _dtype_for(self._model, storage)
            for source in sources:
                tensor = empty_on(owners.get(storage), storage.tensor.shape, dtype, storage.module)
                files[source.path][source.name] = tensor
                if loaded.setdefault(storage, tensor) is not tensor:
                    repeats.append((storage, source, tensor))
        read_files(files, "Loading")
        files.clear()
        for storage, source, tensor in repeats:
            if not torch.equal(tensor, loaded[storage]):
                raise ValueError(
                    f"the model ties '{source.name}' to '{storage.name}', but their values differ "
                    f"in {source.path}. Build it untied, as with tie_word_embeddings=False"
                )
        for storage, tensor in loaded.items():
            _replace(storage.tensor, tensor.detach())
        for target, tensor in self._computed:
            _replace(target, tensor.to(target.dtype, copy=True))


def _replace(target: torch.Tensor, value: torch.Tensor) -> None:
    """It stays the same object, so that ties and optimizers keep it."""
    is_parameter = isinstance(target, Parameter)
    if is_parameter:
        value = Parameter(value, target.requires_grad)
    vars(value).update(vars(target))
    torch.utils.swap_tensors(target, value)
    if native.owner_of(target):
        make_remote(target, native.storage_of(target), is_parameter)


def _by_model_names(
    model: Module, weights: dict[str, Weight], storages: dict[str, Storage]
) -> dict[str, Weight]:
    """A checkpoint of a Hugging Face model may be that of its base model, or the reverse."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def model_name(name: str) -> str:
        candidates = (name, prefix + name, name.removeprefix(prefix))
        return next((each for each in candidates if each in storages), name)

    return {model_name(name): weight for name, weight in weights.items()}


def _dtype_for(model: Module, storage: Storage) -> torch.dtype:
    """Hugging Face models name the modules that must not be in half precision."""
    dtype = storage.tensor.dtype
    patterns: list[str] = []
    if dtype in (torch.float16, torch.bfloat16):
        patterns += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = any(re.search(each.replace("*", ".*"), storage.name) for each in patterns)
    return torch.float32 if is_kept else dtype


def _computed_tensors(
    model: Module, left_out: list[Storage]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each meta tensor that no checkpoint has, such as rotary frequencies, with its values."""
    wanted = {storage.name: storage.tensor for storage in left_out}
    wanted |= {name: tensor for name, tensor in _attributes(model) if tensor.is_meta}
    values: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules():
        inside = (name for name in wanted.keys() - values.keys() if name.startswith(prefix))
        if hasattr(module, "config_class") and any(inside):
            twin = _without_parameters(module)
            tensors = (*twin.named_buffers(remove_duplicate=False), *_attributes(twin))
            values |= {join_names(prefix, name): it for name, it in tensors if not it.is_meta}
    shapes = {name: each.shape for name, each in values.items()}
    if unknown := [name for name, each in wanted.items() if shapes.get(name) != each.shape]:
        raise ValueError(
            f"no checkpoint has {list_names(unknown)}, and the meta device has lost the values. "
            "Give them real tensors before the split, or build the model under "
            "accelerate.init_empty_weights(), which keeps buffers"
        )
    return list({id(each): (each, values[name]) for name, each in wanted.items()}.values())


def _attributes(model: Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                yield join_names(prefix, name), value


def _without_parameters(model: Any) -> Module:
    """Builds a Hugging Face model again, with each parameter on the meta device from the start."""

    def to_meta(_module: Module, _name: str, parameter: Parameter) -> Any:
        return parameter if parameter.is_meta else Parameter(parameter.to("meta"), False)

    with (
        torch.nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
    ):
        twin: Module = type(model)(model.config)
    return twin
