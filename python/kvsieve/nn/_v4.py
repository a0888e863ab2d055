"""The indexer layers of DeepSeek-V4 and V4.1."""

from typing import ClassVar

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import COMPRESSION_RATIO, HEAD_DIM
from kvsieve._core.arguments import DeviceLike
from kvsieve._core.library import LATENT_DIM
from kvsieve.nn._compressing import CompressingIndexer
from kvsieve.nn._families import V4, V41, read_config
from kvsieve.nn._layer import Indexer
from kvsieve.nn._loading import Sources
from kvsieve.nn._modules import HeadNorm, KeyCompressor
from kvsieve.nn._roles import roles_of
from kvsieve.nn._rotation import v4_rope

_V4_RATIOS = {0, COMPRESSION_RATIO, 128}  # of its three kinds of layer
_MAX_CANDIDATES = 4096
_CANDIDATE_SIZES = (1, 2, 4, 8, 16, 32, 64)


class DeepseekV4Indexer(CompressingIndexer):
    """The indexer of DeepSeek-V4, with a compressed key for every four tokens. Arguments are as in V3.2's."""

    tokens_per_key = COMPRESSION_RATIO
    _token_values = 4 * HEAD_DIM  # two halves of values, then two of gates
    _sources: ClassVar[Sources] = {
        "wq_b.weight": (("wq_b.weight", "q_b_proj.weight"),),
        "weights_proj.weight": (("weights_proj.weight", "scorer.weights_proj.weight"),),
        "compressor.wkv_gate.weight": (
            ("compressor.wkv.weight", "kv_proj.weight"),
            ("compressor.wgate.weight", "gate_proj.weight"),
        ),
        "compressor.ape": (("compressor.ape", "position_bias"),),
        "compressor.norm.weight": (("compressor.norm.weight", "kv_norm.weight"),),
    }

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
        family, config = read_config(self, config, V4)
        config.section("compress_rates").require("compressed_sparse_attention", COMPRESSION_RATIO)
        if set(config.get("compress_ratios", ())) - _V4_RATIOS:
            raise config.error(f"config.compress_ratios is {config.get('compress_ratios')}, expected only 0, 4 and 128")
        family = family._replace(hadamard=hadamard, power_of_two_scales=power_of_two_scales)
        super().__init__(family, config, v4_rope(config, max_positions), device, dtype)
        norm = HeadNorm(family.eps(config), device)
        self.compressor = KeyCompressor(self.hidden_size, 2 * HEAD_DIM, COMPRESSION_RATIO, norm, self._weight().dtype)
        self.requires_grad_(False)

    def _project_keys(self, x: Tensor) -> Tensor:
        return self._for_state(self.compressor.wkv_gate(x))

    def _norm(self) -> kvsieve.Norm:
        return self.compressor.norm.argument()

    def _position_bias(self) -> Tensor:
        return self.compressor.ape


class DeepseekV41Indexer(Indexer):
    """The indexer of one of DeepSeek-V4.1's layers, in the roles that the config gives it. Arguments are as in V3.2's.

    Attributes:
        owns_keys: it makes index keys of its attention's latents. Other layers take the cache of the last that does.
        publishes_candidates, uses_candidates: it writes, or picks among, `num_candidates` blocks for each row.
    """

    _latent_size = LATENT_DIM

    def __init__(
        self,
        config: object,
        layer_id: int,
        *,
        max_positions: int | None = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        family, config = read_config(self, config, V41)
        config.require("head_dim", LATENT_DIM)
        roles = roles_of(config, layer_id)
        super().__init__(family, config, v4_rope(config, max_positions), device, dtype)
        self.tokens_per_key, self.owns_keys = roles.tokens_per_key, roles.owns_keys
        self.publishes_candidates, self.uses_candidates = roles.publishes_candidates, roles.uses_candidates
        if self.publishes_candidates or self.uses_candidates:
            self.num_candidates = config.size("candidate_topk_blocks", _MAX_CANDIDATES)
            self.candidate_size = config.size("candidate_block_size")
            config.require("candidate_block_size", *_CANDIDATE_SIZES)
        if self.owns_keys:
            self.wk = nn.Linear(LATENT_DIM, HEAD_DIM, bias=False, device=device, dtype=dtype)
            self.k_norm = HeadNorm(family.eps(config), device)
        self.requires_grad_(False)

    def _project_keys(self, x: Tensor) -> Tensor:
        keys: Tensor = self.wk(x)
        return keys

    def _norm(self) -> kvsieve.Norm:
        return self.k_norm.argument()
