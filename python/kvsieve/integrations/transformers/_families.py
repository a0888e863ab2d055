"""The models that are served, and how to find their parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn

from kvsieve._calls.prepare import HEAD_DIM, WIDE_HEAD_DIM
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve._core.library import MAX_K
from kvsieve.integrations.transformers import _blocks, _compressed, _grouped, _latent, _pools
from kvsieve.integrations.transformers._attending import MAX_HEADS

_HEADS, _PICKS, _UNSCALED_DIMS = range(1, MAX_HEADS + 1), range(1, MAX_K + 1), (HEAD_DIM, WIDE_HEAD_DIM)
_SIZES: Mapping[str, Sequence[int]] = {
    "index_head_dim": (HEAD_DIM,),
    "qk_rope_head_dim": (ROPE_VALUES,),
    "index_n_heads": _HEADS,
    "index_topk": _PICKS,
}


class Family(NamedTuple):
    folder: str
    prefix: str
    attention: Callable[..., Any]
    indexer: Callable[..., Any]
    has_dense_layers: bool = False  # its layers without an indexer attend to no picks, and stay as they are
    renames: Mapping[str, str] = MappingProxyType({})  # of the parts whose classes end otherwise
    sizes: Mapping[str, Sequence[int]] = _SIZES  # what the kernels take, by the config's names
    width: Callable[[Any], int] = attrgetter("index_topk")  # of an indexer's picks for a row
    quantises_keys: bool = True

    @property
    def source(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    def name(self, part: str) -> str:
        return self.prefix + self.renames.get(part, part)

    def includes(self, module: nn.Module, part: str) -> bool:
        return any((kind.__module__, kind.__name__) == (self.source, self.name(part)) for kind in type(module).__mro__)

    def defines_forward_of(self, module: nn.Module) -> bool:
        """False for a subclass's `forward`, and for one that was patched into the class."""
        forward: Any = type(module).forward
        homes = []
        while forward is not None:
            homes.append(getattr(forward, "__globals__", {}).get("__name__", ""))
            forward = getattr(forward, "__wrapped__", None)
        return homes[-1] == self.source and all(home.startswith(("transformers.", "torch.")) for home in homes)


def _like_v32(
    folder: str, prefix: str, *, shares_picks: bool = False, has_dense_layers: bool = False, **differences: Any
) -> Family:
    variation = _latent.Variation(**differences)
    attention = partial(_latent.sharing_attention if shares_picks else _latent.attention, variation=variation)
    return Family(folder, prefix, attention, partial(_latent.indexer, variation=variation), has_dense_layers)


def _like_qwen(folder: str, prefix: str) -> Family:
    sizes = {"indexer_head_dim": _UNSCALED_DIMS, "indexer_n_heads": _HEADS, "indexer_budget": _PICKS}
    return Family(
        folder, prefix, _grouped.gated_attention, _pools.mean_indexer, renames={"Indexer": "QSAIndexer"}, sizes=sizes,
        width=_pools.mean_width, quantises_keys=False,
    )  # fmt: skip


_TEXT_MODEL = {"Model": "TextModel"}
_HY4 = _like_v32(
    "hy_v4", "HYV4", shares_picks=True, interleaved=True, rope_last=True, casts_for_key_norm=True, has_sinks=True,
    gate="gate_proj",
)  # fmt: skip
_MISTRAL = _latent.Variation(interleaved=True)
V4 = Family("deepseek_v4", "DeepseekV4", _compressed.attention, _compressed.indexer)
FAMILIES = (
    _like_v32("deepseek_v32", "DeepseekV32"),
    _like_v32("glm_moe_dsa", "GlmMoeDsa", shares_picks=True, interleaved=True),
    _HY4,
    _HY4._replace(folder="hy_v4_vl", prefix="HYV4VL", renames=_TEXT_MODEL),
    _like_v32(
        "dots3_note", "Dots3NoteText", has_dense_layers=True, interleaved=True, rescales_latents=True, gate="g_proj"
    ),
    Family(
        "mistral_large4", "MistralLarge4Text", partial(_latent.mistral_attention, variation=_MISTRAL),
        partial(_latent.mistral_indexer, variation=_MISTRAL),
    ),
    V4,
    Family(
        "glm5_next", "Glm5NextText", partial(_latent.glm5_next_attention, variation=_latent.Variation()),
        _pools.gated_indexer, sizes={**_SIZES, "qk_rope_head_dim": (0,)}, width=_pools.gated_width,
    ),
    _like_qwen("qwen4_exp", "Qwen4ExpText"),
    _like_qwen("qwen4", "Qwen4Text"),
    _like_qwen("qwen4_moe", "Qwen4MoeText"),
    Family(
        "minimax_m3_vl", "MiniMaxM3VL", _grouped.block_attention, _blocks.indexer, has_dense_layers=True,
        renames=_TEXT_MODEL, width=attrgetter("topk_blocks"), quantises_keys=False,
        sizes={
            "index_head_dim": _UNSCALED_DIMS, "index_n_heads": range(1, 17), "index_topk_blocks": _PICKS,
            "index_block_size": tuple(1 << shift for shift in range(5, 17)),
        },
    ),
)  # fmt: skip


def parts(model: nn.Module, part: str) -> Iterator[tuple[Family, Any]]:
    return ((family, module) for module in model.modules() for family in FAMILIES if family.includes(module, part))


def sparse_layers(model: nn.Module) -> list[tuple[Family, Any]]:
    layers = parts(model, "Attention")
    return [(family, layer) for family, layer in layers if not family.has_dense_layers or layer.indexer is not None]


def other_indexers(model: nn.Module) -> list[str]:
    """The names of the classes that seem to be indexers, and are of no family."""
    known = {module for _, module in parts(model, "Indexer")}
    names = {type(module).__name__ for module in model.modules() if module not in known}
    return sorted(name for name in names if name.endswith("Indexer"))
