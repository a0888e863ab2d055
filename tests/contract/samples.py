"""Calls at the soak's sizes that can be made again and again, and compared without waiting for the device."""

from operator import attrgetter

import torch

import kvsieve
from kvsieve.soak.calls import RECIPES
from kvsieve.soak.case import SCALES
from kvsieve.soak.dice import Dice
from kvsieve.soak.image import pack
from kvsieve.soak.trial import Trial, passed
from support import attention_inputs
from support.attention_checks import marked_outputs
from support.checks import poisoned, poisoned_picks
from support.given_scores import mixed_rows, random_table
from support.inputs import MAX_K, causal, make_batch, make_prefill
from support.patterns import pattern_scores
from support.sparse_inputs import OPTIONS, make_sparse_batch


class Sample:
    """All of a call's tensors lie in `memory`, with guards between them. Only `check` waits for the device."""

    def __init__(self, call, name, trial, device):
        self.call, self.name, self._finish = call, f"{call}/{name}", trial.finish
        self.layout, self.before = pack(trial.arguments, device)
        self.memory = self.before.clone()
        self.arguments = self.layout.bind(self.memory)
        self.after = None
        self._was_wrong = torch.zeros_like(self.memory, dtype=torch.bool)

    def __repr__(self):
        return f"{self.name} ({self.layout})"

    def recorded(self):
        """Takes what a plain call leaves behind as the right result."""
        self.load()
        self.run()
        self.after = self.memory.clone()
        return self

    def load(self, variant=None):
        """Sets the inputs and the state, and poisons the outputs. It is a kernel, which a call's own may overlap."""
        torch.bitwise_or((variant or self).before, 0, out=self.memory)

    def run(self, workspace=None):
        keywords = {"workspace": workspace} if RECIPES[self.call].takes_workspace else {}
        result = attrgetter(self.call)(kvsieve)(**passed(self.arguments), **keywords)
        if self._finish is not None:
            self._finish(self.arguments, result)

    def compare(self, variant=None):
        self._was_wrong |= self.memory != (variant or self).after

    def check(self):
        __tracebackhide__ = True
        assert not self._was_wrong.any(), f"{self} differs from a plain call: {self.layout.locate(self._was_wrong)}"


def repeat(samples, workspace=None):
    """The calls follow each other with nothing in between."""
    for sample in reversed(samples):
        sample.load()
    for sample in samples:
        sample.run(workspace)
    for sample in reversed(samples):
        sample.compare()


def check_all(samples):
    __tracebackhide__ = True
    if samples[0].memory.is_cuda:
        torch.cuda.synchronize()
    for sample in samples:
        sample.check()


def draw_sample(call, seed, device, variant=0):
    """The variants of a seed have the same shapes and options."""
    return Sample(call, seed, RECIPES[call].draw(Dice(seed, variant, device, SCALES[device.type])), device)


def draw_every_call(device):
    return [draw_sample(call, seed, device) for call, recipe in RECIPES.items() for seed in range(recipe.cases)]


def _picking(device, scale):
    for batch, k in [
        (make_batch(device, [4500 * scale, 10, 5000], heads=8), 2048),
        (make_batch(device, [9000] * scale, heads=8, shared_pages=300), MAX_K),
        (make_prefill(device, causal(8, 1500 * scale), [10], heads=8), 2048),
        (make_prefill(device, causal(2 * scale, 2000), causal(2, 450 * scale), heads=8, format="fp4").flat(), 512),
        (make_batch(device, [0, 5, 300]), 512),
        (make_batch(device, scores=[pattern_scores("clustered_5", device, 10_000 * scale, 2048)]), 2048),
        (make_batch(device, [200, 0, 77] * 5 * scale, heads=32, page_size=1), 1),
        (make_batch(device, scores=[pattern_scores("none_pickable", device, 20_000, 7)]), 7),
    ]:
        outputs = poisoned_picks(batch, k, scores=k != 2048).as_outputs()
        given = {name: output for name, output in outputs.items() if output is not None}
        yield "index_topk_flat" if batch.is_flat else "index_topk", batch.arguments() | {"k": k} | given


def _selecting(device, scale):
    width = 15_000 * scale  # a GPU splits such rows
    for rows, k, fill in [(1, 2048, False), (3 * scale + 6, MAX_K, False), (3, 1, True)]:
        paging = {"block_table": random_table(device, rows, width, 64) - 100_000, "page_size": 64}
        out = poisoned(device, rows, k, dtype=torch.int32)
        yield "topk", {"scores": mixed_rows(device, rows, width), "k": k, "fill": fill, "out": out} | paging


def _attending(device, scale):
    dense = [
        [(1, 1500 * scale)],
        [(1, 30), (2, 100)],
        [(40 * scale, 40 * scale)],
        [(2, 500 * scale), *[(1, 50)] * 15 * scale],
        [(4, 0)],
    ]
    batches = [attention_inputs.make_batch(device, requests, shared_keys=4096) for requests in dense]
    for rows, k, format, heads, options in [
        (1, 400 * scale, "v32", 16, ()),
        (2, 100 * scale, "v4", 70, OPTIONS),
        (2, 100 * scale, "v41", 8, OPTIONS),
        (3 * scale, 30 * scale, "f16", 5, OPTIONS),
        (scale**2, 40, "v32", 24, ()),
        (4, 0, "bf16", 16, ()),
    ]:
        batches.append(make_sparse_batch(device, rows, k, format=format, heads=heads, options=options))
    for batch in batches:
        yield batch.CALL, batch.arguments | marked_outputs(batch)


def scratch_users(device):
    """Calls that use scratch memory in each way that there is, which drawn ones might miss."""
    scale = 1 if SCALES[device.type] == 1 else 20
    calls = [*_picking(device, scale), *_selecting(device, scale), *_attending(device, scale)]
    return [Sample(call, f"scratch {i}", Trial(arguments), device) for i, (call, arguments) in enumerate(calls)]


def recorded(samples):
    return [sample.recorded() for sample in samples]


def in_lanes(device, count):
    """Every call and every use of scratch memory, dealt out to so many lists. The device is idle on return."""
    samples = recorded(scratch_users(device) + draw_every_call(device))
    check_all(samples)
    return samples, [samples[lane::count] for lane in range(count)]
