"""The indexer layers of DeepSeek-V3.2 and its variations, with a key for each token."""

from typing import ClassVar

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import HEAD_DIM
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve._core.arguments import DeviceLike, as_int, check_tensors
from kvsieve.nn._config import Config
from kvsieve.nn._families import DOTS3, GLM5, HY4, KIMI, LONGCAT, MISTRAL, NORM_EPS, V32, Family, read_config
from kvsieve.nn._layer import Indexer
from kvsieve.nn._loading import Sources
from kvsieve.nn._modules import HeadNorm, PositionScaling
from kvsieve.nn._rotation import RopeSettings, attention_rope


class DsaIndexer(Indexer):
    """The indexer of V3.2, GLM-5, Kimi-K3.1, LongCat-2, `hy_v4`, `mistral_large4` or `dots3_note`, by the config.

    Args:
        config: the model's `transformers` config, or the dict of its config.json. Another model's is refused.
        layer_id: needed for `mistral_large4`, some of whose layers have no RoPE.
        rope_alpha: needed for its other layers: the decoder's `rotary_emb.alpha`, [32].
        hadamard, power_of_two_scales: as in `DeepseekV32Indexer`, and by default the model's.
    """

    families: ClassVar[tuple[Family, ...]] = (V32, GLM5, KIMI, LONGCAT, HY4, MISTRAL, DOTS3)
    _sources: ClassVar[Sources] = {
        "softmax_scaling.scale": (("softmax_scaling.scale", "ssmax_scaling.s"),),
        "softmax_scaling.bias": (("softmax_scaling.bias", "ssmax_scaling.b"),),
    }

    def __init__(
        self,
        config: object,
        layer_id: int | None = None,
        *,
        rope_alpha: Tensor | None = None,
        hadamard: bool | None = None,
        power_of_two_scales: bool | None = None,
        max_positions: int | None = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        family, config = read_config(self, config, *self.families)
        if hadamard is not None:
            family = family._replace(hadamard=hadamard)
        if power_of_two_scales is not None:
            family = family._replace(power_of_two_scales=power_of_two_scales)
        rope = attention_rope(config, max_positions) if family.has_rope else None
        if rope is not None and family.scales_by_position:
            rope = _learned_rope(config, rope, layer_id, rope_alpha)
        elif rope_alpha is not None:
            raise config.error("got rope_alpha, expected it only for mistral_large4")
        super().__init__(family, config, rope, device, dtype)

        self.keep = config.ends("index_init_tokens", "index_local_tokens", self.k)
        self.wk = nn.Linear(self.hidden_size, HEAD_DIM, bias=False, device=device, dtype=dtype)
        self.k_norm = HeadNorm(family.eps(config), device, has_bias=config.get("index_k_norm_type") != "rms")
        self._scales_by_position = family.scales_by_position
        if family.scales_by_position:
            self.q_input_norm = nn.LayerNorm(self.hidden_size, NORM_EPS, device=device, dtype=dtype)
            self.softmax_scaling = PositionScaling(self.num_heads, device)
        self.requires_grad_(False)

    def _query_source(self, x: Tensor, q_lora: Tensor | None, positions: Tensor) -> Tensor:
        if self._scales_by_position:  # which reads the positions before the library has checked them
            check_tensors(self._name, ("positions",), (positions,))
            if positions.numel() != x.shape[0] or positions.device != x.device:
                raise ValueError(
                    f"{self._name}: positions has shape {list(positions.shape)} on {positions.device}, "
                    f"expected [{x.shape[0]}] on {x.device} to match x"
                )
        return super()._query_source(x, q_lora, positions)

    def _project_queries(self, source: Tensor, positions: Tensor) -> Tensor:
        if not self._scales_by_position:
            return super()._project_queries(source, positions)
        q: Tensor = self.softmax_scaling(super()._project_queries(self.q_input_norm(source), positions), positions)
        return q

    def _project_keys(self, x: Tensor) -> Tensor:
        keys: Tensor = self.wk(x)
        return keys

    def _norm(self) -> kvsieve.Norm:
        return self.k_norm.argument()


class DeepseekV32Indexer(DsaIndexer):
    """The indexer of DeepSeek-V3.2 and GLM-5.

    Args:
        config: the model's `transformers` config, or the dict of its config.json. Another model's is refused.
        hadamard: whether queries and keys get the Hadamard transform, which only spreads outliers before quantising.
        power_of_two_scales: rounds each FP8 scale up to a power of two.
        max_positions: the lines of the RoPE table, by default all that the model can see with its RoPE scaling.
        dtype: that of the projections, and of the hidden states.
    """

    families = (V32, GLM5)

    def __init__(
        self,
        config: object,
        *,
        hadamard: bool = True,
        power_of_two_scales: bool = False,
        max_positions: int | None = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            config, hadamard=hadamard, power_of_two_scales=power_of_two_scales, max_positions=max_positions,
            device=device, dtype=dtype,
        )  # fmt: skip


def _learned_rope(
    config: Config, rope: RopeSettings, layer_id: int | None, alpha: Tensor | None
) -> RopeSettings | None:
    turns = config.get("no_rope_layers", ())  # despite its name, 1 for a layer with RoPE
    if layer_id is None or not 0 <= as_int(config.owner, "layer_id", layer_id) < len(turns):
        raise config.error(f"layer_id is {layer_id}, expected a place in config.no_rope_layers, which has {len(turns)}")
    if not turns[layer_id]:
        return None
    if not isinstance(alpha, Tensor):
        raise TypeError(f"{config.owner}: rope_alpha has type {type(alpha).__name__}, expected the model's tensor")
    if alpha.shape != (ROPE_VALUES // 2,):
        raise config.error(f"rope_alpha has shape {list(alpha.shape)}, expected [{ROPE_VALUES // 2}]")
    return rope._replace(speeds=tuple(alpha.double().exp().tolist()))
