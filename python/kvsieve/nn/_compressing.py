"""What the layers that pool tokens into keys have in common: the compressor's state."""

import torch
from torch import Tensor

import kvsieve
from kvsieve._core.arguments import as_int
from kvsieve.nn._layer import Indexer

_MAX_STATE_TOKENS = 1 << 16


class CompressingIndexer(Indexer):
    _token_values: int

    def new_state(self, num_lines: int, *, max_rejected: int = 9) -> Tensor:
        """Returns the compressor's state for so many requests at once. A line needs no clearing between requests.

        Args:
            max_rejected: the most tokens that a request may take back, counted from the furthest that it has reached.
        """
        for name, count in (("num_lines", num_lines), ("max_rejected", max_rejected)):
            if as_int("new_state", name, count) < 0:
                raise ValueError(f"new_state: {name} is {count}, expected 0 or more")
        overlaps = self._pooling is None
        least = 2 * self.tokens_per_key - 1 if overlaps else self.tokens_per_key
        if max_rejected > _MAX_STATE_TOKENS - least:
            raise ValueError(f"new_state: max_rejected is {max_rejected}, expected at most {_MAX_STATE_TOKENS - least}")
        tokens = int(max_rejected) + least
        if overlaps:
            tokens = 1 << (tokens - 1).bit_length()
        return self._weight().new_zeros(num_lines, tokens, self._token_values)

    def _position_bias(self) -> Tensor | None:
        return None

    def _for_state(self, tokens: Tensor) -> Tensor:
        """The state has the layer's dtype even under autocast."""
        return tokens.to(self._weight().dtype) if torch.is_autocast_enabled(tokens.device.type) else tokens

    def _compressor(
        self, state: Tensor | None, state_rows: Tensor | None, prefix_lens: Tensor | None
    ) -> kvsieve.Compressor:
        if state is None:
            raise TypeError(f"{self._name}: state is missing, expected a tensor from new_state")
        return kvsieve.Compressor(self._position_bias(), state, state_rows, prefix_lens)
