"""What gradwire._torch.reducers and .compiled assume of torch."""

import pytest
import torch
from torch import nn

from gradwire._torch.compiled import is_compiler, reduce_compiled
from gradwire._torch.reducers import SCRIPT_TYPES, reduce_torch_object
from jobs import run_processes
from scripting import script


def rebuilt(obj):
    make, arguments = reduce_torch_object(obj)
    return make(*arguments)


def shifted(x: torch.Tensor, shift: int = 2):
    return x + shift


def test_a_scripted_function_loads_from_its_buffer_and_its_schema_has_the_defaults():
    function = rebuilt(script(shifted))
    assert isinstance(function, SCRIPT_TYPES)
    assert (function(torch.ones(())), function(torch.ones(()), 5)) == (3, 6)


def test_a_loaded_script_module_takes_new_parameters_and_a_method_knows_its_module():
    module, x = script(nn.Sequential(nn.Linear(1, 1))), torch.ones(1)
    rebuilt(module)(x).backward()
    assert [each.grad.item() for each in module.parameters()] == [1, 1]
    assert rebuilt(module.forward)(x) == module(x)


@pytest.mark.parametrize("operator", [torch.ops.aten.add, torch.ops.aten.add.Tensor], ids=str)
def test_an_operators_name_is_its_path_in_torch_ops(operator):
    assert rebuilt(operator) is operator


def test_a_custom_op_holds_its_overload():
    def body(_):
        @torch.library.custom_op("gradwire_tests::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        assert rebuilt(double) is torch.ops.gradwire_tests.double.default

    run_processes(1, body)


def test_a_compiled_function_holds_the_original_and_a_context_with_its_options(optimizers_imported):
    def body(_):
        compiled = torch.compile(shifted, backend="eager", fullgraph=True, dynamic=True)
        _, (compiler, original, _) = reduce_compiled(compiled, lambda _: None)
        assert original is shifted
        assert is_compiler(compiler)
        copy = rebuilt(compiler)
        assert (copy.fullgraph, copy._dynamic) == (True, True)

    run_processes(1, body)
