"""The layer as it comes, and with kvsieve enabled. A call fills a new cache, and returns the output and some picks."""

from typing import Any

from torch import Tensor

from kvsieve.integrations.transformers import enable

from ..contender import Call, Contender, Result
from .check import ModelChecker
from .inputs import ModelBatch


def _prefill(batch: ModelBatch, layer: Any, mask: Tensor | None) -> dict[str, Call]:
    rows, picks = batch.checked_rows, []
    layer.indexer.register_forward_hook(lambda module, inputs, output: picks.append(output[0, rows]))

    def call(x: Tensor) -> Result:
        cache = batch.modeling.DynamicCache(config=batch.config)
        output, _ = layer(x, batch.angles, mask, past_key_values=cache, position_ids=batch.position_ids)
        return output[0], picks.pop()

    return {"": call}


def _kvsieve(batch: ModelBatch) -> dict[str, Call]:
    return _prefill(batch, enable(batch.new_layer()), None)


def _untouched(batch: ModelBatch) -> dict[str, Call]:
    """A model makes one dense mask for all its layers, so that is not measured."""
    if not batch.case.runs_untouched:
        return {}
    mask = batch.modeling.create_causal_mask(batch.config, batch.x, None, None, allow_is_causal_skip=False)
    return _prefill(batch, batch.new_layer(), mask)


MODEL_CONTENDERS = (
    Contender(
        "kvsieve-transformers", "transformers with kvsieve", _kvsieve, ModelChecker.picks_and_output, jobs=("model",)
    ),
    Contender("transformers", "transformers, untouched", _untouched, ModelChecker.picks_and_output, jobs=("model",)),
)
