"""Every call, with arguments from its recipe in the soak. A recipe is all that a new call needs to join this folder."""

import re
from operator import attrgetter

import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

import kvsieve
from kvsieve.soak.calls import RECIPES
from kvsieve.soak.dice import Dice
from kvsieve.soak.trial import Fixed, passed

CPU = torch.device("cpu")
EVERY_CALL = pytest.mark.parametrize("call", RECIPES)
CALLS_WITH_A_WORKSPACE = [call for call, recipe in RECIPES.items() if recipe.takes_workspace]


def seeds_of(call, device=CPU):
    """The CPU's draw every format and option. A GPU gets more for a call with more routes."""
    cases = RECIPES[call].cases
    return range(2 * cases if device.type == "cuda" else 6 + cases)


def is_written(call, name):
    """Outputs, states, and the cache of a call that does not just read one."""
    if name.startswith("cache"):
        return not call.startswith(("index_", "gather_"))
    return name.startswith(("out", "state")) or name in ("lse", "max_logits", "compressor.state")


def name_of(path):
    """Such as "out.q.0"."""
    return ".".join(re.findall(r"\w+", keystr(path)))


def snapshot(tensors):
    return [torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()).view(torch.uint8) for t in tensors]


def are_same(first, second):
    return all(torch.equal(*pair) for pair in zip(snapshot(first), snapshot(second), strict=True))


class Drawn:
    """A call's arguments, small and each in memory of its own."""

    def __init__(self, call, seed, device, dice=Dice):
        self.call, self.seed, self.function = call, seed, attrgetter(call)(kvsieve)
        self.trial = RECIPES[call].draw(dice(seed, 0, device, 1))
        self.arguments = {n: v.tensor if isinstance(v, Fixed) else v for n, v in passed(self.trial.arguments).items()}
        leaves = {name_of(path): leaf for path, leaf in tree_flatten_with_path(self.arguments)[0]}
        self.tensors = {name: leaf for name, leaf in leaves.items() if torch.is_tensor(leaf) and leaf.numel() > 0}
        self.written = {name: tensor for name, tensor in self.tensors.items() if is_written(call, name)}
        self.read = {name: tensor for name, tensor in self.tensors.items() if name not in self.written}

    def __repr__(self):
        return f"{self.call}/{self.seed}"

    def run(self, old=None, new=None, **keywords):
        """With one tensor replaced."""
        arguments = tree_map(lambda leaf: new if leaf is old and old is not None else leaf, self.arguments)
        return self.finish(self.function(**arguments | keywords))

    def finish(self, result):
        """Gives a value to what the call may leave undefined."""
        if self.trial.finish is not None:
            self.trial.finish(self.trial.arguments, result)
        return result
