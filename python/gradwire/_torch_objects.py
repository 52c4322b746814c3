"""Teaches pickle the objects of torch that it cannot send by itself."""

import functools
from typing import Any

import torch


def reduce_torch_object(obj: object) -> Any:
    """As `Pickler.reducer_override`."""
    if isinstance(obj, torch.jit.ScriptFunction):
        return _load_script, (_save_script(obj), {})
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
    return NotImplemented


def _save_script(script: Any) -> bytes:
    return bytes(script.save_to_buffer())


def _load_script(data: bytes, parameters: dict[str, torch.Tensor]) -> Any:
    unit = torch._C.CompilationUnit()
    loaded = torch._C.import_ir_module_from_buffer(unit, data, None, {})
    module = torch.jit._recursive.wrap_cpp_module(loaded)
    for name, parameter in parameters.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, module), attribute, parameter)
    return module


def _find_operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)
