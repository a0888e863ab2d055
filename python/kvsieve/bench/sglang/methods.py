"""Compares the plug-in with SGLang where a layer has a state and cannot run twice: at the methods that it replaces.

Each runs with the plug-in and then with SGLang's own kernels, on the same prepared queries and stored keys. SGLang's
attention is given the plug-in's picks, and the model goes on with the plug-in's results.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad

import kvsieve
from kvsieve.integrations.sglang._hooks import stock_kernels

from .judge import Tally

_ATTENTION, _OPS = "sglang.srt.layers.attention", "sglang.kernels.ops.attention"
_FLASHMLA_HEADS = 64

# Takes a tally, the method and its arguments. Returns the plug-in's result.
Compare = Callable[..., Any]


class Method(NamedTuple):
    owner: str
    name: str
    compare: Compare


def _stock(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with stock_kernels():
        return method(*arguments, **keywords)


def _picks(tally: Tally, method: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
    picks = method(*arguments, **keywords)
    # Qwen's decode would otherwise return pools, and leave their tokens to its attention.
    keywords.pop("defer_expansion", None)
    tally.add_overlap(picks, _stock(method, *arguments, **keywords))
    return picks


def _heads(tally: Tally, method: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
    out = method(*arguments, **keywords)
    tally.add_heads(out, _stock(method, *arguments, **keywords))
    return out


def _minimax(tally: Tally, method: Callable[..., tuple[None, Tensor]], /, *arguments: Any, **keywords: Any) -> Any:
    """One method picks and attends."""
    ops, pick, found = import_module(f"{_ATTENTION}.minimax_sparse_ops.minimax_sparse"), kvsieve.index_topk_blocks, []

    def pick_and_keep(*arguments: Any, **keywords: Any) -> Tensor:
        found.append(pick(*arguments, **keywords))
        return found[-1]

    def pick_and_give_way(stock: Callable[..., tuple[Any, ...]], /, **keywords: Any) -> tuple[Any, ...]:
        values, blocks, *rest = stock(**keywords)
        ours = found[-1].transpose(0, 1).contiguous()
        tally.add_overlap(ours.flatten(0, 1), blocks.flatten(0, 1))
        return values, ours, *rest

    with mock.patch.object(kvsieve, "index_topk_blocks", pick_and_keep):
        result = method(*arguments, **keywords)
    names = ("flash_decode_with_topk_idx", "flash_prefill_with_topk_index")
    pickers: dict[str, Any] = {name: partial(pick_and_give_way, getattr(ops, name)) for name in names}
    with mock.patch.multiple(ops, **pickers):
        tally.add_heads(result[1], _stock(method, *arguments, **keywords)[1])
    return result


def _v41_picks(
    tally: Tally, method: Callable[..., None], /, backend: Any, layer: Any, *others: Any, **keywords: Any
) -> None:
    """SGLang gets the plug-in's candidates. It is made to write slots, which in a prefill it may leave out."""
    method(backend, layer, *others, **keywords)
    metadata, ratio, is_decode = backend.forward_metadata, layer.compress_ratio, others[4].forward_mode.is_decode()
    slots, blocks = metadata.core_metadata.sparse_page_indices(ratio), metadata.candidate_metadata
    ours, changes = slots.clone(), dict[str, Any](candidate_metadata=None)
    if is_decode:
        plan = _stock(backend.init_forward_metadata_indexer, metadata.core_metadata, compress_ratio=ratio)
        changes[f"c{ratio}_indexer_metadata"] = plan
    if layer.indexer.uses_candidates:
        module, size = import_module(f"{_ATTENTION}.dsv4.v41_indexer.dense_blocks"), layer.indexer.candidate_block_size
        mask = module.candidate_block_mask(blocks, plan.max_compressed_seq_len, size) if is_decode else None
        changes["candidate_metadata"] = module.BlockIds(blocks, decode_mask=mask)
    with (
        mock.patch.multiple(metadata, **changes),
        mock.patch.object(backend, "_low_ratio_prefill_reads_page_indices", lambda _: True),
    ):
        _stock(method, backend, layer, *others, **keywords)
        if layer.indexer.is_candidate_source:
            tally.add_overlap(blocks, metadata.candidate_metadata.blocks[: len(blocks)], "candidates")
    tally.add_overlap(ours, slots)
    slots.copy_(ours)


def _v41_heads(
    tally: Tally, method: Callable[..., Tensor], /, backend: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any,
    forward_batch: Any, **keywords: Any,
) -> Tensor:  # fmt: skip
    """FlashMLA reads V4.1's records on Hopper only as SGLang's prefill unpacks them, so decode takes that way too."""
    out = method(backend, q, k, v, layer, forward_batch, **keywords)
    core, pool, layer_id = backend.forward_metadata.core_metadata, backend.token_to_kv_pool, layer.layer_id
    window = (pool.get_swa_key_buffer_radix(layer_id), pool.get_swa_key_page_size(), pool.get_swa_key_layout())
    parts = [(*window, core.swa_page_indices, core.swa_topk_lengths)]
    if ratio := keywords["compress_ratio"]:
        entries = (pool.get_extra_key_buffer, pool.get_extra_key_page_size, pool.get_extra_key_layout)
        lists = (core.sparse_page_indices(ratio), core.sparse_topk_lengths(ratio))
        parts.append((*(get(layer_id) for get in entries), *lists))

    unpack, rows = import_module(f"{_OPS}.dsv4.dequant_k_cache").dequantize_k_cache_paged_dsv4, len(q)
    keys: list[Tensor] = []
    indices = []
    for buffer, page_size, layout, slots, counts in parts:
        used, places = slots[:rows].clamp(min=0).unique(return_inverse=True)
        is_seen = (slots[:rows] >= 0) & (torch.arange(slots.shape[1], device=q.device) < counts[:rows, None])
        indices.append((places + sum(map(len, keys))).where(is_seen, -1).int())
        keys.append(unpack(buffer, used, page_size, layout=layout))
    heads = layer.tp_q_head_num
    padding = -heads % _FLASHMLA_HEADS
    expected = import_module(f"{_OPS}.flash_mla_interface").flash_mla_sparse_fwd(
        pad(q[:, :heads], (0, 0, 0, padding)), torch.cat(keys), torch.cat(indices, dim=1)[:, None],
        backend.softmax_scale, attn_sink=pad(keywords["attn_sink"][:heads], (0, padding)),
    )[0]  # fmt: skip
    tally.add_heads(out[:, :heads], expected[:, :heads])
    return out


def _methods(owner: str, compare: Compare, *names: str) -> list[Method]:
    return [Method(f"{_ATTENTION}.{owner}", name, compare) for name in names]


# By the name of a module that only such a model has.
METHODS = {
    "DeepseekV41Indexer": [
        *_methods("deepseek_v4_backend.DeepseekV4AttnBackend", _v41_picks, "_low_ratio_index_topk"),
        *_methods("deepseek_v4_backend.DeepseekV4AttnBackend", _v41_heads, "_forward_attention"),
    ],
    "MiniMaxM3Attention": _methods(
        "minimax_sparse.bf16_backend.MiniMaxBF16SparseAttnBackend", _minimax, "forward_decode", "forward_extend"
    ),
    "QSAIndexer": [
        *_methods("qsa.qsa_indexer.QSAIndexer", _picks, "select_decode_tokens", "select_prefill_tokens"),
        *_methods("qwen_sparse_attn_backend.QwenSparseAttnBackend", _heads, "_forward_decode", "_forward_extend"),
    ],
    "IndexerKPool": [
        *_methods("dsa.dsa_indexer_kpool.IndexerKPool", _picks, "_get_topk_paged", "_get_topk_ragged_kpool_plan"),
        *_methods("dsa_backend.DeepseekSparseAttnBackend", _heads, "forward_decode", "forward_extend"),
    ],
}
