"""A DeepSeek-V3.2 attention layer of `transformers` with seeded random weights, and a prompt for it."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..harness.case import Case, JobKind

_CHECKED_ROWS = 16


@dataclass(frozen=True)
class ModelCase(Case):
    """One whole prompt. `heads` and `k` are the indexer's, and sizes that are not named are the model's."""

    job: JobKind = "model"
    hidden_size: int = 7168
    q_lora_rank: int = 1536
    attention_heads: int = 128
    runs_untouched: bool = True

    @property
    def hidden_bytes(self) -> int:
        return len(self.seq_lens) * self.hidden_size * torch.bfloat16.itemsize


class ModelBatch:
    def __init__(self, case: ModelCase, device: torch.device) -> None:
        self.case, self.device = case, device
        self.modeling: Any = importlib.import_module("transformers.models.deepseek_v32.modeling_deepseek_v32")
        self.config = self.modeling.DeepseekV32Config(
            num_hidden_layers=1,
            hidden_size=case.hidden_size,
            q_lora_rank=case.q_lora_rank,
            num_attention_heads=case.attention_heads,
            num_key_value_heads=case.attention_heads,
            index_n_heads=case.heads,
            index_topk=case.k,
            attn_implementation="sdpa",
        )
        generator = torch.Generator(device).manual_seed(1)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator)

        # Each projection keeps its values near 1, and so do the norms.
        self.weights = {
            name: normal(*weight.shape).mul_(weight.shape[1] ** -0.5)
            if weight.ndim == 2
            else normal(*weight.shape).mul_(0.1).add_(int(name.endswith("weight")))
            for name, weight in self._empty_layer().named_parameters()
        }
        rows = len(case.seq_lens)
        self.x = normal(1, rows, case.hidden_size)
        self.layers = (self.x,)
        self.position_ids = torch.arange(rows, device=device)[None]
        self.angles = self.modeling.DeepseekV32RotaryEmbedding(self.config).to(device)(self.x, self.position_ids)
        self.checked_rows = torch.arange(_CHECKED_ROWS, device=device) * (rows - 1) // (_CHECKED_ROWS - 1)

    @property
    def held_bytes(self) -> int:
        """Of the weights and the inputs."""
        return sum(tensor.nbytes for tensor in (*self.weights.values(), self.x, self.position_ids, *self.angles))

    def new_layer(self) -> Any:
        """An untouched layer. All of them share their weights."""
        layer = self._empty_layer()
        layer.load_state_dict(self.weights, assign=True)
        return layer.eval().requires_grad_(False)

    def _empty_layer(self) -> Any:
        with torch.device("meta"):
            return self.modeling.DeepseekV32Attention(self.config, 0)
