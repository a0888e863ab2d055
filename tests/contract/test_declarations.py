"""A public call and its declaration in the library are matched by name when the package is imported."""

import inspect
import pickle

import pytest
import torch

import kvsieve
from kvsieve._core.declare import declare


def test_a_parameter_that_only_the_library_has_is_refused():
    def remap_slots(slots, out): ...

    with pytest.raises(TypeError, match=r"remap_slots: nothing gives \['mapping'\], which the library takes"):
        declare()(remap_slots)


def test_a_keyword_that_only_python_has_is_refused():
    def remap_slots(slots, mapping, out, *, offset=0): ...

    with pytest.raises(TypeError, match=r"remap_slots: nothing takes \['offset'\]"):
        declare()(remap_slots)


def test_a_rule_may_name_only_values_of_its_call():
    def remap_slots(slots, mapping, out=None): ...

    def new_out(positions): ...

    with pytest.raises(TypeError, match=r"remap_slots: nothing gives \['positions'\], which new_out takes"):
        declare({"out": new_out})(remap_slots)
    with pytest.raises(TypeError, match=r"remap_slots: new_out takes \['positions'\], which the library does not"):
        declare(results={"out": new_out})(remap_slots)


def test_a_generated_call_looks_like_the_function_that_was_written():
    assert str(inspect.signature(kvsieve.remap_slots)) == (
        "(slots: torch.Tensor, mapping: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor"
    )
    assert kvsieve.remap_slots.__doc__.startswith("Returns mapping[slots]")
    assert pickle.loads(pickle.dumps(kvsieve.remap_slots)) is kvsieve.remap_slots
    with pytest.raises(TypeError, match=r"remap_slots\(\) missing 1 required positional argument: 'mapping'"):
        kvsieve.remap_slots(torch.zeros(1))


def test_the_schema_has_the_declared_order_and_kinds():
    assert str(torch.ops.kvsieve.reset_swap_state.default._schema) == (
        "kvsieve::reset_swap_state(Tensor(a!) held, Tensor(b!) order, Tensor? table_rows, SymInt resident) -> ()"
    )
    assert str(torch.ops.kvsieve.store_keys.default._schema).endswith(", bool preshuffled=False) -> ()")


class Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.seen.append(function)
        return function(*arguments, **keywords or {})


def test_a_function_mode_neither_slows_a_plain_call_nor_hides_its_checks():
    scores = torch.tensor([[1.0, 3.0, 2.0]])
    v, s = torch.ones(1, 2, 1, 4, requires_grad=True), torch.zeros(1, 2, 1)
    with Watcher() as watcher:
        picks = kvsieve.topk(scores, 2)
        assert watcher.seen == []
        with pytest.raises(ValueError, match="scores is a negated view"):
            kvsieve.topk(torch._neg_view(scores), 2)
        assert kvsieve.merge_states(v, s)[0].requires_grad
    assert picks.tolist() == [[1, 2]] and picks._version == 1


def test_a_call_can_itself_be_compiled():
    compiled = torch.compile(kvsieve.topk, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([[1.0, 3.0, 2.0]]), 2).tolist() == [[1, 2]]
