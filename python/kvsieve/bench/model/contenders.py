"""The layer as it comes, and with kvsieve enabled. A call fills a new cache, and returns the output and some picks."""

from typing import Any

from torch import Tensor

from kvsieve.integrations.transformers import enable

from ..harness.contender import Call, Contender, Result
from .check import ModelChecker
from .inputs import ModelBatch


def _prefill(batch: ModelBatch, layer: Any) -> dict[str, Call]:
    """The picks come from a call of their own, since an indexer that has a hook sorts them."""
    counts, picks = batch.modeling.create_compression_mask(batch.config, batch.x, None), []

    def output(x: Tensor) -> Tensor:
        cache = batch.modeling.DynamicCache(config=batch.config)
        result: Tensor = layer(x, batch.angles, counts, cache=cache, position_ids=batch.position_ids)[0]
        return result[0]

    with layer.indexer.register_forward_hook(
        lambda module, inputs, result: picks.append(result[0, batch.checked_rows])
    ):
        output(batch.x)

    def call(x: Tensor) -> Result:
        return output(x), picks[0]

    return {"": call}


def _kvsieve(batch: ModelBatch) -> dict[str, Call]:
    return _prefill(batch, enable(batch.new_layer()))


def _untouched(batch: ModelBatch) -> dict[str, Call]:
    return _prefill(batch, batch.new_layer()) if batch.case.runs_untouched else {}


MODEL_CONTENDERS = (
    Contender(
        "kvsieve-transformers", "transformers with kvsieve", _kvsieve, ModelChecker.picks_and_output, jobs=("model",)
    ),
    Contender("transformers", "transformers, untouched", _untouched, ModelChecker.picks_and_output, jobs=("model",)),
)
