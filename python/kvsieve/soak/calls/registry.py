"""The recipes, by the name of their call in `kvsieve`."""

from collections.abc import Callable
from typing import NamedTuple

from ..dice import Dice
from ..trial import Trial

DrawTrial = Callable[[Dice], Trial]


class Recipe(NamedTuple):
    draw: DrawTrial
    cases: int  # in each pool
    takes_workspace: bool  # every other case then passes one


RECIPES: dict[str, Recipe] = {}


def recipe(call: str, *, cases: int = 1, takes_workspace: bool = False) -> Callable[[DrawTrial], DrawTrial]:
    def register(draw: DrawTrial) -> DrawTrial:
        RECIPES[call] = Recipe(draw, cases, takes_workspace)
        return draw

    return register
