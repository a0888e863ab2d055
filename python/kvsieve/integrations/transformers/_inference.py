"""Refuses what a replaced attention layer cannot give: gradients, attention weights, and other kinds of attention."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._attending import attention_function, modeling

_NO_GRADIENTS = (
    "kvsieve's attention has no gradients: for inference call model.eval() or use torch.no_grad(), "
    "and to train call kvsieve.integrations.transformers.disable(model)"
)
# A model hands every keyword down to its attention layers. These are theirs, or change nothing in the untouched ones.
_KNOWN_KEYWORDS = frozenset(
    {
        *("position_embeddings", "attention_mask", "cache", "position_ids", "prev_topk_indices", "use_cache"),
        *("input_ids", "shared_kv_states"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        *("is_causal", "output_attentions", "output_hidden_states", "output_router_logits"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
        *("token_type_ids", "cache_position", "debug_io", "debug_io_dir", "prune_layers"),
    }
)


class _RefuseBackward(torch.autograd.Function):
    """Without it a backward pass would follow the residual stream around the layer, and give wrong gradients."""

    @staticmethod
    def forward(context: Any, output: Tensor, *sources: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError(_NO_GRADIENTS)


def for_inference(
    attention: Callable[..., tuple[Any, ...]], layer: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Any, ...]:
    """Calls `attention` as the `forward` of `layer`."""
    keywords = with_cache_named(keywords)
    _check_settings(layer, keywords)
    tracked = (hidden_states, *layer.parameters()) if torch.is_grad_enabled() else ()
    sources = [tensor for tensor in tracked if tensor.requires_grad]
    if sources and layer.training:
        raise UnsupportedError(_NO_GRADIENTS)
    # With no such source, a hook may still bring in a tensor that takes gradients.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not sources):
        output, *others = attention(layer, hidden_states, *arguments, **keywords)
    if sources:
        output = _RefuseBackward.apply(output, *sources)  # type: ignore[no-untyped-call]
    return (output, *others)


def with_cache_named(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`transformers` takes `past_key_values` for `cache`."""
    renamed = dict(keywords)
    if "past_key_values" in renamed:
        renamed.setdefault("cache", renamed.pop("past_key_values"))
    return renamed


def _check_settings(layer: Any, keywords: Mapping[str, Any]) -> None:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    config = layer.config
    if unknown := [name for name, value in keywords.items() if name not in _KNOWN_KEYWORDS and value is not None]:
        raise UnsupportedError(f"the model got {', '.join(unknown)}, which kvsieve's attention does not take")
    if keywords.get("output_attentions", config.output_attentions):
        raise UnsupportedError("output_attentions is set, but kvsieve's attention forms no attention weights")
    is_causal = keywords.get("is_causal")
    if not (getattr(config, "is_causal", True) if is_causal is None else is_causal):
        raise UnsupportedError("is_causal is False, but kvsieve's attention is causal")
    if layer.training and layer.attention_dropout:
        raise UnsupportedError("attention_dropout is set, but kvsieve's attention drops nothing: call model.eval()")
    name, function = config._attn_implementation, attention_function(layer)
    if function is not sdpa_attention_forward and function is not modeling(layer).eager_attention_forward:
        raise UnsupportedError(
            f"attn_implementation is {name!r}, expected the 'eager' or 'sdpa' of transformers, which kvsieve replaces"
        )
