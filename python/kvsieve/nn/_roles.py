"""What one of DeepSeek-V4.1's layers does, by its config."""

from typing import NamedTuple

from kvsieve._core.arguments import as_int
from kvsieve.nn._config import Config


class Roles(NamedTuple):
    tokens_per_key: int
    owns_keys: bool
    publishes_candidates: bool
    uses_candidates: bool


def roles_of(config: Config, layer_id: int) -> Roles:
    """Raises for a layer that runs no indexer, or that would read keys or candidates which no layer writes for it."""
    layer_id = as_int(config.owner, "layer_id", layer_id)
    indexers, ratios = (
        list(config.get("index_source_layer_ids", ())),
        dict(enumerate(config.get("compress_ratios", ()))),
    )
    if layer_id not in indexers:
        raise config.error(f"layer_id is {layer_id}, expected one of config.index_source_layer_ids, {indexers}")
    if (ratio := ratios.get(layer_id)) not in (1, 2):
        raise config.error(f"config.compress_ratios has {ratio} for layer {layer_id}, expected 1 or 2")

    def owner_of(layer: int) -> int | None:
        return max((owner for owner in config.get("kv_source_layer_ids", ()) if owner <= layer), default=None)

    owner = owner_of(layer_id)
    if owner is None or owner not in indexers or ratios.get(owner) != ratio:
        raise config.error(
            f"layer {layer_id} reads the keys of {owner} in config.kv_source_layer_ids, "
            f"expected a layer with an indexer and a ratio of {ratio}"
        )
    publisher = config.get("candidate_source_layer_id", -1) if config.get("candidate_topk_blocks", 0) > 0 else -1
    uses_candidates = 0 <= publisher < layer_id
    if uses_candidates and (publisher not in indexers or ratios.get(publisher) != ratio):
        raise config.error(
            f"config.candidate_source_layer_id is {publisher}, expected a layer with an indexer and a ratio of {ratio}"
        )
    return Roles(int(ratio), owner == layer_id, publisher == layer_id, uses_candidates)
