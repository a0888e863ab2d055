"""The `forward` of a decoder: it checks what no layer may start on, and spares DeepSeek-V4 its dense mask."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from kvsieve.integrations.transformers._attending import modeling
from kvsieve.integrations.transformers._compressed import WINDOWS
from kvsieve.integrations.transformers._forwards import has_our_forward, hooks_see_keywords, is_enabled, outer_forward
from kvsieve.integrations.transformers._masks import check_padding, windows
from kvsieve.integrations.transformers._picking import check_cached_keys

_PARAMETERS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")


def forward(decoder: Any, *arguments: Any, indexers: Sequence[nn.Module], has_windows: bool, **keywords: Any) -> Any:
    given = {"cache": keywords.get("past_key_values"), **keywords, **dict(zip(_PARAMETERS, arguments, strict=False))}
    ids, padding, position_ids, cache, embeddings, use_cache = (given.get(name) for name in _PARAMETERS)
    x = embeddings if ids is None else ids
    for indexer in indexers:
        if is_enabled(indexer):
            check_cached_keys(indexer, cache)

    if x is not None and not isinstance(padding, dict):
        if padding is not None:
            check_padding(padding, len(x))
        if has_windows and _hides_masks(decoder):
            if cache is None and (decoder.config.use_cache if use_cache is None else use_cache):
                cache = modeling(decoder).DynamicCache(config=decoder.config)  # as empty as the one that it will make
            masks = {WINDOWS: windows(decoder.config.sliding_window, x, padding, position_ids, cache)}
            if any(kind != "sliding_attention" for kind in decoder.config.layer_types):
                masks["compression"] = modeling(decoder).create_compression_mask(decoder.config, x, padding, cache)
            if len(arguments) > 1:
                arguments = (arguments[0], masks, *arguments[2:])
            else:
                keywords["attention_mask"] = masks
    return type(decoder).forward(decoder, *arguments, **keywords)


def _hides_masks(decoder: Any) -> bool:
    """Whether the masks reach our attention layers unseen. Whoever else looks at them expects the dense one."""
    stock = modeling(decoder).DeepseekV4DecoderLayer.forward
    return all(
        outer_forward(layer) is stock
        and has_our_forward(layer.self_attn)
        and not (hooks_see_keywords(layer) or hooks_see_keywords(layer.self_attn))
        for layer in decoder.layers
    )


def keep_padding_mask(*, attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """Stands in for the call with which `generate` makes DeepSeek-V4's dense mask for a static cache."""
    return attention_mask
