"""Each model's indexer layer."""

from typing import ClassVar

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import COMPRESSION_RATIO, HEAD_DIM
from kvsieve._core.arguments import DeviceLike, as_int
from kvsieve._core.library import LATENT_DIM
from kvsieve.nn._config import Config
from kvsieve.nn._families import LAYER_NORM_EPS, V4, V32, V41
from kvsieve.nn._layer import Indexer
from kvsieve.nn._loading import Sources
from kvsieve.nn._modules import TOKEN_VALUES, KeyCompressor, KeyNorm
from kvsieve.nn._roles import roles_of
from kvsieve.nn._rotation import v4_rope, v32_rope

_V4_RATIOS = {0, COMPRESSION_RATIO, 128}  # of its three kinds of layer
_MAX_CANDIDATES = 4096
_CANDIDATE_SIZES = (1, 2, 4, 8, 16, 32, 64)
_TOKENS_BEFORE = 2 * COMPRESSION_RATIO - 1  # that a key pools, before the one that completes it
_MAX_REJECTED = (1 << 16) - _TOKENS_BEFORE  # in the largest state that the library takes


class DeepseekV32Indexer(Indexer):
    """The indexer of DeepSeek-V3.2 and GLM-5, with a key for each token.

    Args:
        config: the model's `transformers` config, or the dict of its config.json. Another model's is refused.
        hadamard: whether queries and keys get the Hadamard transform, which only spreads outliers before quantising.
        power_of_two_scales: rounds each FP8 scale up to a power of two.
        max_positions: the lines of the RoPE table, by default all that the model can see with its RoPE scaling.
        dtype: that of the projections, and of the hidden states.
    """

    tokens_per_key = 1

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
        config = Config(type(self).__name__, config)
        model_type = V32.check(config)
        super().__init__(
            config,
            v32_rope(config, max_positions),
            interleaved=bool(config.get("indexer_rope_interleave", model_type == "glm_moe_dsa")),
            last=False,
            hadamard=hadamard,
            power_of_two_scales=power_of_two_scales,
            device=device,
            dtype=dtype,
        )
        self.wk = nn.Linear(self.hidden_size, HEAD_DIM, bias=False, device=device, dtype=dtype)
        self.k_norm = KeyNorm(LAYER_NORM_EPS, has_bias=True, device=device)
        self.requires_grad_(False)

    def _project_keys(self, x: Tensor) -> Tensor:
        keys: Tensor = self.wk(x)
        return keys

    def _norm(self) -> kvsieve.Norm:
        return self.k_norm.argument()


class DeepseekV4Indexer(Indexer):
    """The indexer of DeepSeek-V4, with a compressed key for every four tokens. Arguments are as in V3.2's."""

    tokens_per_key = COMPRESSION_RATIO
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
        config = Config(type(self).__name__, config)
        V4.check(config)
        config.section("compress_rates").require("compressed_sparse_attention", COMPRESSION_RATIO)
        if set(config.get("compress_ratios", ())) - _V4_RATIOS:
            raise config.error(f"config.compress_ratios is {config.get('compress_ratios')}, expected only 0, 4 and 128")
        super().__init__(
            config,
            v4_rope(config, max_positions),
            interleaved=True,
            last=True,
            hadamard=hadamard,
            power_of_two_scales=power_of_two_scales,
            device=device,
            dtype=dtype,
        )
        self.compressor = KeyCompressor(
            self.hidden_size, config.get("rms_norm_eps", 1e-6), device, self.wq_b.weight.dtype
        )
        self.requires_grad_(False)

    def new_state(self, num_lines: int, *, max_rejected: int = 9) -> Tensor:
        """Returns the compressor's state for so many requests at once. A line needs no clearing between requests.

        Args:
            max_rejected: the most tokens that a request may take back, counted from the furthest that it has reached.
        """
        for name, count in (("num_lines", num_lines), ("max_rejected", max_rejected)):
            if as_int("new_state", name, count) < 0:
                raise ValueError(f"new_state: {name} is {count}, expected 0 or more")
        if max_rejected > _MAX_REJECTED:
            raise ValueError(f"new_state: max_rejected is {max_rejected}, expected at most {_MAX_REJECTED}")
        tokens = 1 << (int(max_rejected) + _TOKENS_BEFORE - 1).bit_length()
        return self.weights_proj.weight.new_zeros(num_lines, tokens, TOKEN_VALUES)

    def _project_keys(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.compressor.wkv_gate(x)
        # They go into the state, which has the layer's dtype even under autocast.
        return tokens.to(self.weights_proj.weight.dtype) if torch.is_autocast_enabled(x.device.type) else tokens

    def _norm(self) -> kvsieve.Norm:
        return self.compressor.norm.argument()

    def _compressor(
        self, state: Tensor | None, state_rows: Tensor | None, prefix_lens: Tensor | None
    ) -> kvsieve.Compressor:
        if state is None:
            raise TypeError(f"{self._name}: state is missing, expected a tensor from new_state")
        return kvsieve.Compressor(self.compressor.ape, state, state_rows, prefix_lens)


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
        config = Config(type(self).__name__, config).with_text()
        V41.check(config)
        config.require("head_dim", LATENT_DIM)
        roles = roles_of(config, layer_id)
        super().__init__(
            config,
            v4_rope(config, max_positions),
            interleaved=True,
            last=True,
            hadamard=False,
            v41_rounding=True,
            power_of_two_scales=True,
            device=device,
            dtype=dtype,
        )
        self.tokens_per_key, self.owns_keys = roles.tokens_per_key, roles.owns_keys
        self.publishes_candidates, self.uses_candidates = roles.publishes_candidates, roles.uses_candidates
        if self.publishes_candidates or self.uses_candidates:
            self.num_candidates = config.size("candidate_topk_blocks", _MAX_CANDIDATES)
            self.candidate_size = config.size("candidate_block_size")
            config.require("candidate_block_size", *_CANDIDATE_SIZES)
        if self.owns_keys:
            self.wk = nn.Linear(LATENT_DIM, HEAD_DIM, bias=False, device=device, dtype=dtype)
            self.k_norm = KeyNorm(config.get("rms_norm_eps", 1e-6), has_bias=False, device=device)
        self.requires_grad_(False)

    def _project_keys(self, x: Tensor) -> Tensor:
        keys: Tensor = self.wk(x)
        return keys

    def _norm(self) -> kvsieve.Norm:
        return self.k_norm.argument()
