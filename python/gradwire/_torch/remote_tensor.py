"""RemoteTensor, the tensor subclass whose memory is on another worker.

Operators reach the native core through `__torch_dispatch__`. The methods here are those that would
touch the memory without the dispatcher.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch

from gradwire._exceptions import WorkerLost
from gradwire._extension import native
from gradwire._worker import worker

# torch takes an instance of any subclass for a Parameter if it has this attribute.
_IS_PARAMETER = "_is_param"
# Keeps the local copy of the storage alive, and with it the addresses that were handed out.
_HELD = "_gradwire_local_alias"
_TENSOR_DATA: Any = vars(torch._C.TensorBase)["data"]


class RemoteTensor(torch.Tensor):
    """A tensor on another worker. It stands in wherever a CPU tensor does."""

    __module__ = "gradwire"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__ = classmethod(native.dispatch)  # type: ignore[assignment]

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter like another one by calling its type."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        pass

    @property
    def data(self) -> torch.Tensor:
        alias: torch.Tensor = _TENSOR_DATA.__get__(self)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """A local value goes to this tensor's owner, unless other tensors share its memory."""
        native.before_write(self)
        is_movable = type(value) is torch.Tensor and is_dense_on_cpu(value)
        if is_movable and native.owner_of(self) and native.describe_storage(value)[2] == 1:
            native.set_storage(value, native.copy_storage_beside(value, self))
        _TENSOR_DATA.__set__(self, value)

    def tolist(self) -> Any:
        return local_copy(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return native.local_alias(self).requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return native.local_alias(self).requires_grad_(self.requires_grad).__dlpack__(**options)

    def data_ptr(self) -> int:
        return _held_alias(self).data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return _held_alias(self).untyped_storage()

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Any:
        raise RuntimeError(
            f"share_memory_() cannot share a tensor that is on worker '{native.owner_of(self)}'"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        try:
            values = repr(local_copy(self)).removesuffix(")")
        except WorkerLost:
            values = f"tensor(<lost>, size={tuple(self.shape)}"
        if self.grad_fn is not None:
            values += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            values += ", requires_grad=True"
        return f"{values}, owner={native.owner_of(self)!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor or parameter, which loads without gradwire."""
        return _as_plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        """A copy on the same owner. As in torch, copies of parameters share no storage."""
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy "
                "protocol. Detach it first"
            )
        if native.owner_of(self) is None:
            return copy.deepcopy(_as_plain(self), memo)
        is_parameter = isinstance(self, torch.nn.Parameter)
        storages = {} if is_parameter else memo.setdefault(__name__, {})
        if (key := native.describe_storage(self)[0]) not in storages:
            storages[key] = native.copy_storage_beside(self, self)
        result = self.data
        make_remote(result, storages[key], is_parameter)
        memo[id(self)] = result.requires_grad_(self.requires_grad)
        if not is_parameter:
            result.grad = copy.deepcopy(self.grad, memo)
            vars(result).update(copy.deepcopy(_own_attributes(self), memo))
        return result


native.set_remote_tensor_class(RemoteTensor)


def make_remote(tensor: torch.Tensor, storage: torch.Tensor, is_parameter: bool) -> None:
    """Moves `tensor` onto the remote `storage`. It stays the same object, with its hooks."""
    native.set_storage(tensor, storage)
    vars(tensor).pop(_HELD, None)
    if is_parameter:
        setattr(tensor, _IS_PARAMETER, True)
        native.keep_gradient_on_owner(tensor)


def view_of(
    storage: torch.Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """A tensor in the remote `storage` that is no view to autograd."""
    whole = storage[: len(storage) - len(storage) % dtype.itemsize].view(dtype)
    return whole.as_strided(shape, strides, offset).data


def empty_on(
    owner: str | None, shape: Sequence[int], dtype: torch.dtype, module: str | None = None
) -> torch.Tensor:
    """`module` is the name of the module whose parameter it will be."""
    if owner is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = worker().allocate_storage(math.prod(shape) * dtype.itemsize, owner, module)
    return view_of(storage, dtype, shape, torch.empty(shape, device="meta").stride(), 0)


def is_dense_on_cpu(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def local_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def _held_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter does not hold it, or the driver would keep a copy of it for good."""
    alias = native.local_alias(tensor)
    if not isinstance(tensor, torch.nn.Parameter):
        setattr(tensor, _HELD, alias)
    return alias


def _own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in (_IS_PARAMETER, _HELD)}


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    plain = native.local_alias(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        plain = torch.nn.Parameter(plain, tensor.requires_grad)
    vars(plain).update(_own_attributes(tensor))
    return plain.requires_grad_(tensor.requires_grad)
