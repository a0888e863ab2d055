"""A case of one layer at a model's published sizes. Lengths count tokens."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..harness.case import HEAD_DIM, KEY_BYTES, LATENT_DIM, PAGE_SIZE, Case, JobKind, pages_of


class Model(NamedTuple):
    """What a layer does with a request's tokens."""

    name: Literal["v41", "minimax", "qwen", "glmflash"]
    page_tokens: int  # SGLang's page size for it
    key_tokens: int  # the tokens that one of the indexer's keys stands for
    pick_tokens: int  # the same for a pick
    k: int  # a row's picks
    key_bytes: int
    dim: int  # of attention's heads


V41_PAIRS = Model("v41", 256, 2, 2, 512, KEY_BYTES["fp4"], LATENT_DIM)
V41 = V41_PAIRS._replace(key_tokens=1, pick_tokens=1)
MINIMAX = Model("minimax", 128, 1, 128, 16, 2 * HEAD_DIM, 128)
QWEN = Model("qwen", 64, 4, 4, 512, 2 * HEAD_DIM, 256)
GLM_FLASH = Model("glmflash", 256, 4, 4, 512, KEY_BYTES["fp8"], LATENT_DIM)


@dataclass(frozen=True)
class LayerCase(Case):
    """`heads` are those of attention's queries."""

    job: JobKind = "layer"
    model: Model = V41_PAIRS
    index_heads: int = 32
    key_heads: int = 0  # of grouped-query attention
    candidates: Literal["", "choosing", "among"] = ""  # what the layer does with DeepSeek-V4.1's

    @property
    def request_pages(self) -> list[int]:
        """Of SGLang's size."""
        return [pages_of(length, self.model.page_tokens) for length in self.request_lens]

    @property
    def num_slots(self) -> int:
        return sum(self.request_pages) * self.model.page_tokens

    @property
    def token_bytes(self) -> int:
        """In attention's cache."""
        if self.model.name == "v41":
            return KEY_BYTES["v41_fp4_new"] // self.model.key_tokens
        return 2 * max(2 * self.key_heads, 1) * self.model.dim

    @property
    def page_bytes(self) -> int:
        """Of both caches."""
        return PAGE_SIZE * (self.token_bytes + self.model.key_bytes // self.model.key_tokens)

    @property
    def num_pages(self) -> int:
        return self.num_slots // PAGE_SIZE

    @property
    def num_scored_pages(self) -> int:
        """As many as hold the bytes of all index keys and of one row's picks for each request."""
        model, lengths = self.model, self.request_lens
        picked = sum(min(length, model.k * model.pick_tokens) for length in lengths)
        return (sum(lengths) // model.key_tokens * model.key_bytes + picked * self.token_bytes) // self.page_bytes + 1

    @property
    def flop(self) -> int:
        model = self.model
        picked = sum(min(length, model.k * model.pick_tokens) for length in self.seq_lens)
        attended = picked // model.key_tokens if model.name == "v41" else picked
        return 2 * (
            self.num_keys // model.key_tokens * self.index_heads * HEAD_DIM + 2 * attended * self.heads * model.dim
        )
