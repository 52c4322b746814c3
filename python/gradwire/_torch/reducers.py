"""Pickle reducers for the objects of torch that pickle cannot send by itself."""

import functools
import importlib
import sys
import types
from typing import Any

import torch

from gradwire._torch.compiled import is_compiler, reduce_compiler


class LoadedFunction:
    """A scripted function with default arguments. torch saves it as a module, and without them."""

    def __init__(self, module: Any, defaults: dict[str, tuple[int, object]]) -> None:
        self._module = module
        self._defaults = defaults

    def __call__(self, *args: object, **kwargs: object) -> object:
        left = {name: value for name, (at, value) in self._defaults.items() if at >= len(args)}
        return self._module(*args, **(left | kwargs))


SCRIPT_TYPES = (
    torch.jit.ScriptFunction,
    LoadedFunction,
    torch.jit.ScriptModule,
    torch._C.ScriptMethod,
)


def reduce_torch_object(obj: object) -> Any:
    """As `Pickler.reducer_override`."""
    if isinstance(obj, torch.jit.ScriptFunction):
        return _load_function, (_save_script(obj), _defaults_of(obj))
    if isinstance(obj, torch.jit.ScriptModule):
        # The tensors travel a second time, as themselves, so that gradients reach the originals.
        state = dict(obj.named_parameters(remove_duplicate=False))
        return _load_script, (_save_script(obj), state)
    if isinstance(obj, torch._C.ScriptMethod):
        return getattr, (torch.jit._recursive.wrap_cpp_module(obj.owner), obj.name)
    if isinstance(obj, torch._ops.OpOverload):
        return _find_operator, (str(obj),)
    if isinstance(obj, torch._ops.OpOverloadPacket):
        return _find_operator, (obj._qualified_op_name.replace("::", "."),)
    if isinstance(obj, torch._library.custom_ops.CustomOpDef):
        return _find_operator, (str(obj._opoverload),)
    if isinstance(obj, (torch.finfo, torch.iinfo)):
        return type(obj), (getattr(torch, obj.dtype),)
    if type(obj) is torch.UntypedStorage:
        elements = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj)
        return torch.Tensor.untyped_storage, (elements,)
    if isinstance(obj, types.ModuleType) and sys.modules.get(obj.__name__) is obj:
        # `torch.backends.cudnn` and the configs are of subclasses, which cloudpickle does not know.
        return (
            NotImplemented
            if type(obj) is types.ModuleType
            else (importlib.import_module, (obj.__name__,))
        )
    if is_compiler(obj):
        return reduce_compiler(obj)
    return NotImplemented


def _save_script(script: Any) -> bytes:
    return bytes(script.save_to_buffer())


def _load_script(data: bytes, parameters: dict[str, torch.Tensor]) -> Any:
    unit = torch._C.CompilationUnit()
    load: Any = torch._C.import_ir_module_from_buffer  # its stub is out of date
    loaded = load(unit, data, None, {}, False)
    module = torch.jit._recursive.wrap_cpp_module(loaded)
    for name, parameter in parameters.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, module), attribute, parameter)
    return module


def _defaults_of(function: Any) -> dict[str, tuple[int, object]]:
    """By name, with their positions."""
    return {
        argument.name: (position, argument.default_value)
        for position, argument in enumerate(function.schema.arguments)
        if argument.has_default_value()
    }


def _load_function(data: bytes, defaults: dict[str, tuple[int, object]]) -> Any:
    return LoadedFunction(_compiled(data), defaults) if defaults else _compiled(data)


@functools.lru_cache(maxsize=256)
def _compiled(function: bytes) -> Any:
    """A function has no state, so its calls can use one compilation."""
    return _load_script(function, {})


def _find_operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)
