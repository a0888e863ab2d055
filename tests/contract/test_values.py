"""Contract point 7: bad values in tensors never fault, and KVSIEVE_CHECK=1 raises for them."""

import contextlib
import re

import torch
from torch.utils._pytree import tree_flatten_with_path

from contract.calls import EVERY_CALL, Drawn, are_same, name_of, seeds_of, snapshot
from contract.samples import Sample
from kvsieve.soak.calls import RECIPES
from kvsieve.soak.case import Case
from support.checks import raise_faults
from support.processes import run_in_new_process


@EVERY_CALL
def test_the_effect_of_bad_values_is_the_references(backend, call):
    """The recipes draw lengths, pages, lines and slots far out of range. Making a case raises if it is wrong."""
    for seed in seeds_of(call, backend.device):
        Case(call, seed, backend.device, backend.workspace)


def indices_of(drawn):
    return [name for name, tensor in drawn.read.items() if tensor.dtype in (torch.int32, torch.int64)]


@EVERY_CALL
def test_check_mode_raises_before_it_writes_or_changes_nothing(backend, monkeypatch, call):
    for seed in seeds_of(call, backend.device):
        drawn, unchecked = (Drawn(call, seed, backend.device) for _ in range(2))
        before = snapshot(drawn.written.values())
        unchecked.run()
        with monkeypatch.context() as patch:
            patch.setenv("KVSIEVE_CHECK", "1")
            try:
                drawn.run()
            except ValueError as error:
                assert re.match(rf"{drawn.function.__name__}: .*\b(row|request|rank) \d+", str(error)), error
                assert "scores are NaN" in str(error) or are_same(drawn.written.values(), before), drawn
            else:
                assert are_same(drawn.written.values(), unchecked.written.values()), drawn


def garbage_like(tensor, generator):
    """Small values of either sign, some of the tensor's own in other places, and some at the ends of the dtype."""
    limits, own = torch.iinfo(tensor.dtype), tensor.flatten().cpu().long()
    ends = torch.tensor([limits.min, limits.max, limits.min + 1, min(2**32 + 1, limits.max - 1)])
    options = torch.cat([own[torch.randint(len(own), (20,), generator=generator)], torch.arange(-2, 14), ends])
    return options[torch.randint(len(options), tensor.shape, generator=generator)].to(tensor.device, tensor.dtype)


def call_with_garbage(device):
    generator = torch.Generator().manual_seed(0)
    for call in RECIPES:
        for seed in seeds_of(call, device):
            drawn = Drawn(call, seed, device)
            sample = Sample(call, seed, drawn.trial, device)
            leaves = {name_of(path): leaf for path, leaf in tree_flatten_with_path(sample.arguments)[0]}
            outputs = [leaf for name, leaf in leaves.items() if name in drawn.written or name.startswith("_results")]
            for names in [*([name] for name in indices_of(drawn)), indices_of(drawn)]:
                sample.load()
                for name in names:
                    leaves[name].copy_(garbage_like(leaves[name], generator))
                sample.after = sample.memory.clone()
                with contextlib.suppress(ValueError):  # some values cannot be padding
                    sample.run()
                    raise_faults(device)
                for output in outputs:
                    view = sample.after.view(output.dtype)
                    view.as_strided(output.shape, output.stride(), output.storage_offset()).copy_(output)
                sample.compare()
                sample.check()


def test_any_indices_write_to_nothing_but_the_outputs(backend):
    # A fault would end the CUDA context, and with it the later tests.
    run_in_new_process(call_with_garbage, backend.device) if backend.is_gpu else call_with_garbage(backend.device)
