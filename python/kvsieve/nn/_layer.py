"""What the indexer layers have in common: all but how a token becomes a key."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.cuda import Event, Stream

import kvsieve
from kvsieve._calls.indexer import check_picks
from kvsieve._calls.prepare import HEAD_DIM, PreparedQueries, empty_queries, format_of
from kvsieve._core.arguments import DeviceLike, as_int, check_tensors
from kvsieve._core.library import MAX_K
from kvsieve.nn._config import Config
from kvsieve.nn._loading import Loader, Sources
from kvsieve.nn._rotation import RopeSettings
from kvsieve.nn._streams import check_streams, forked

_MAX_HEADS = 128
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_BLOCK_SIZE = (128, 128)
_PICKING_NAMES = (
    "cache",
    "block_table",
    "q_indptr",
    "table_rows",
    "prefix_groups",
    "candidates",
    "out_candidates",
    "out",
    "out_positions",
    "workspace",
)


class Indexer(nn.Module):
    """The base of the indexer layers. They are for inference, and their parameters take no gradients."""

    tokens_per_key: int
    # The roles of a layer, which differ only in DeepSeek-V4.1.
    owns_keys = True
    publishes_candidates = False
    uses_candidates = False
    num_candidates = 0
    candidate_size = 8

    _latent_size: int | None = None  # if its keys come from latents, and not from the hidden states
    _sources: ClassVar[Sources] = {}

    def __init__(
        self,
        config: Config,
        rope: RopeSettings,
        *,
        interleaved: bool,
        last: bool,
        hadamard: bool,
        v41_rounding: bool = False,
        power_of_two_scales: bool,
        device: DeviceLike,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._name = type(self).__name__
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in _DTYPES:
            raise TypeError(f"{self._name}: dtype is {dtype}, expected torch.float32, torch.float16 or torch.bfloat16")
        self.hidden_size, self.q_lora_rank = config.size("hidden_size"), config.size("q_lora_rank")
        self.num_heads, self.k = config.size("index_n_heads", _MAX_HEADS), config.size("index_topk", MAX_K)
        self.power_of_two_scales = power_of_two_scales
        self.wq_b = nn.Linear(self.q_lora_rank, self.num_heads * HEAD_DIM, bias=False, device=device, dtype=dtype)
        self.weights_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False, device=device, dtype=dtype)

        rows, columns = config.section("quantization_config").get("weight_block_size", _BLOCK_SIZE)
        self._block_size = (rows, columns)
        # The table is no buffer: a cast must not round it, and a move must not give each layer a copy.
        self._rope = rope
        self.rotation = kvsieve.Rotation(
            rope.table(self.weights_proj.weight), interleaved, last, hadamard, v41_rounding
        )
        self.register_load_state_dict_post_hook(Indexer._move_table)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def forward(
        self,
        x: Tensor,
        q_lora: Tensor,
        positions: Tensor,
        cache: Tensor,
        block_table: Tensor,
        *,
        q_indptr: Tensor | None = None,
        table_rows: Tensor | None = None,
        state: Tensor | None = None,
        state_rows: Tensor | None = None,
        prefix_lens: Tensor | None = None,
        skip_compressor: bool = False,
        streams: Sequence[Stream] | None = None,
        q_lora_ready: Event | None = None,
        return_positions: bool = False,
        max_seq_len: int | None = None,
        layout: str = "plain",
        out: Tensor | None = None,
        out_positions: Tensor | None = None,
        workspace: Tensor | None = None,
        prefix_groups: Tensor | None = None,
        latents: Tensor | None = None,
        candidates: Tensor | None = None,
        out_candidates: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Stores the rows' keys, and returns the slots of the k keys that each row picks, as `index_topk` does.

        Args:
            x: the hidden states [T, hidden_size], in the layer's dtype unless autocast is on.
            q_lora: the attention's normalised low-rank queries [T, q_lora_rank].
            positions: int32 or int64 [T], each token's place in its request. A row whose position is -1 is padding.
            cache: an FP8 or FP4 cache, as `new_cache` makes it.
            state, state_rows, prefix_lens: DeepSeek-V4's, as in `kvsieve.Compressor`; see `new_state`.
            skip_compressor: leaves out the key branch, for keys that `write_keys` has stored already.
            streams: side streams for the key, weight and query branches, in that order. A branch without one runs on
                the current stream, and all are joined before the picks are made.
            q_lora_ready: an event that the query branch waits for before it reads q_lora.
            return_positions: returns (slots, positions), where positions count a request's keys.
            block_table, q_indptr, table_rows, max_seq_len, layout, out, out_positions, workspace, prefix_groups: as in
                `index_topk`.
            latents: for a layer of DeepSeek-V4.1 that owns keys, the `out` of `prepare_latents`.
            candidates, out_candidates: int32 [T, num_candidates], for one that uses or publishes candidates.
        """
        self._check_input("x", x, self.hidden_size)
        self._check_input("q_lora", q_lora, self.q_lora_rank, x.shape[0])
        check_streams(self._name, x.device, streams, q_lora_ready)
        stores_keys = self.owns_keys and not skip_compressor
        self._check_roles(x, latents, candidates, out_candidates, stores_keys)
        compressor = self._compressor(state, state_rows, prefix_lens) if stores_keys else None
        source = x if latents is None else latents
        out, out_positions = self._outputs(
            x,
            (cache, block_table, q_indptr, table_rows, prefix_groups, candidates, out_candidates),
            max_seq_len,
            out,
            out_positions,
            return_positions,
            workspace,
        )
        paging: dict[str, Any] = {"q_indptr": q_indptr, "table_rows": table_rows, "layout": layout}
        format = format_of(self._name, cache)
        prepared = empty_queries(x, x.shape[0], self.num_heads, format)

        if streams:
            with forked(x.device, streams) as branches:
                if stores_keys:
                    with torch.cuda.stream(branches.keys):
                        self._store_keys(source, positions, cache, block_table, compressor, paging)
                with torch.cuda.stream(branches.weights):
                    weights = self.weights_proj(x)
                with torch.cuda.stream(branches.queries):
                    q = self._project_queries(q_lora, q_lora_ready)
                    if branches.weights != branches.queries:
                        branches.queries.wait_stream(branches.weights)
                        weights.record_stream(branches.queries)
                    self._prepare_queries(q, weights, positions, q_indptr, format, prepared)
        elif not stores_keys:
            weights = self.weights_proj(x)
            self._prepare_queries(
                self._project_queries(q_lora, q_lora_ready), weights, positions, q_indptr, format, prepared
            )
        else:
            keys, weights = self._project_keys(source), self.weights_proj(x)
            q = self._project_queries(q_lora, q_lora_ready)
            if q.dtype != keys.dtype:  # under autocast
                q = q.to(keys.dtype)
            kvsieve.prepare_step(
                q, weights, cache, keys, positions, block_table, self._norm(), self.rotation,
                compressor=compressor, power_of_two_scales=self.power_of_two_scales,
                tokens_per_key=self.tokens_per_key, out=prepared, **paging,
            )  # fmt: skip

        kvsieve.index_topk(
            prepared.q, cache, prepared.weights, prepared.seq_lens, block_table, self.k,
            max_seq_len=max_seq_len, out=out, out_positions=out_positions, workspace=workspace,
            prefix_groups=prefix_groups, out_candidates=out_candidates, candidates=candidates,
            candidate_size=self.candidate_size, **paging,
        )  # fmt: skip
        return (out, out_positions) if return_positions and out_positions is not None else out

    @torch.no_grad()
    def write_keys(
        self,
        x: Tensor,
        positions: Tensor,
        cache: Tensor,
        block_table: Tensor,
        *,
        q_indptr: Tensor | None = None,
        table_rows: Tensor | None = None,
        state: Tensor | None = None,
        state_rows: Tensor | None = None,
        prefix_lens: Tensor | None = None,
        layout: str = "plain",
    ) -> None:
        """The key branch of `forward` alone. In DeepSeek-V4.1, `x` is the latents."""
        if not self.owns_keys:
            raise ValueError(f"{self._name}: write_keys was called, expected that only on a layer that owns keys")
        self._check_input("x", x, self._latent_size or self.hidden_size)
        paging = {"q_indptr": q_indptr, "table_rows": table_rows, "layout": layout}
        self._store_keys(x, positions, cache, block_table, self._compressor(state, state_rows, prefix_lens), paging)

    def load_parameters(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        """Loads the tensors whose names start with `prefix`, such as "model.layers.3.self_attn.indexer.".

        They may have a checkpoint's names or those of `transformers`, and FP8 weights are multiplied out by their
        blocks' scales. `load_state_dict` takes the same; this call changes nothing unless all of them are in order.
        """
        own = {name: tensors[name] for name in tensors if name.startswith(prefix)}
        loader = self._loader()
        loader.translate(own, prefix, require_all=True)
        parameters = {name: own.pop(prefix + name) for name in loader.parameters}
        if own:
            raise ValueError(f"{self._name}: got {', '.join(own)}, expected only the layer's parameters, each once")
        self.load_state_dict(parameters)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, k={self.k}"

    # What a model defines.

    def _project_keys(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _norm(self) -> kvsieve.Norm:
        raise NotImplementedError

    def _compressor(
        self, state: Tensor | None, state_rows: Tensor | None, prefix_lens: Tensor | None
    ) -> kvsieve.Compressor | None:
        if state is not None or state_rows is not None or prefix_lens is not None:
            raise ValueError(
                f"{self._name}: got state, state_rows or prefix_lens, expected none since it has no compressor"
            )
        return None

    # The steps of `forward`.

    def _check_input(self, name: str, tensor: Tensor, width: int, rows: int | None = None) -> None:
        check_tensors(self._name, (name,), (tensor,))
        weight = self.weights_proj.weight
        if tensor.dtype != weight.dtype and not (
            tensor.dtype in _DTYPES and torch.is_autocast_enabled(tensor.device.type)
        ):
            raise TypeError(f"{self._name}: {name} has dtype {tensor.dtype}, expected the layer's {weight.dtype}")
        if tensor.device != weight.device:
            raise ValueError(f"{self._name}: {name} is on device {tensor.device}, expected the layer's {weight.device}")
        self._check_shape(name, tensor, width, rows)

    def _check_shape(self, name: str, tensor: Tensor, width: int, rows: int | None) -> None:
        if tensor.ndim != 2 or tensor.shape[1] != width or (rows is not None and tensor.shape[0] != rows):
            expected = f"[rows, {width}]" if rows is None else f"[{rows}, {width}] to match the rows of x"
            raise ValueError(f"{self._name}: {name} has shape {list(tensor.shape)}, expected {expected}")

    def _check_roles(
        self,
        x: Tensor,
        latents: Tensor | None,
        candidates: Tensor | None,
        out_candidates: Tensor | None,
        stores_keys: bool,
    ) -> None:
        for name, tensor, is_needed, role in (
            ("latents", latents, stores_keys and self._latent_size is not None, "stores keys from latents"),
            ("candidates", candidates, self.uses_candidates, "picks among candidates"),
            ("out_candidates", out_candidates, self.publishes_candidates, "publishes candidates"),
        ):
            if tensor is None:
                if is_needed:
                    raise TypeError(f"{self._name}: {name} is missing, expected it since this layer {role}")
            elif not is_needed:
                raise ValueError(f"{self._name}: got {name}, expected it only in a call that {role}")
            elif name == "latents":
                self._check_input(name, tensor, self._latent_size or 0, x.shape[0])
            else:
                check_tensors(self._name, (name,), (tensor,))
                self._check_shape(name, tensor, self.num_candidates, x.shape[0])

    def _store_keys(
        self,
        source: Tensor,
        positions: Tensor,
        cache: Tensor,
        block_table: Tensor,
        compressor: kvsieve.Compressor | None,
        paging: dict[str, Any],
    ) -> None:
        kvsieve.prepare_keys(
            cache, self._project_keys(source), positions, block_table, self._norm(), self.rotation,
            compressor=compressor, power_of_two_scales=self.power_of_two_scales, tokens_per_key=self.tokens_per_key,
            **paging,
        )  # fmt: skip

    def _outputs(
        self,
        x: Tensor,
        paging: tuple[Tensor | None, ...],
        max_seq_len: int | None,
        out: Tensor | None,
        out_positions: Tensor | None,
        needs_positions: bool,
        workspace: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Checks what only `index_topk` takes, so that no key is stored by a call that it would refuse."""
        if max_seq_len is not None and as_int(self._name, "max_seq_len", max_seq_len) < 0:
            raise ValueError(f"{self._name}: max_seq_len is {max_seq_len}, expected 0 or more")
        check_tensors(self._name, _PICKING_NAMES, paging[:2], (*paging[2:], out, out_positions, workspace))
        if out is None:
            out = x.new_empty(x.shape[0], self.k, dtype=torch.int32)
        if out_positions is None and needs_positions:
            out_positions = x.new_empty(x.shape[0], self.k, dtype=torch.int32)
        tensors = dict(zip(_PICKING_NAMES, (*paging, out, out_positions, workspace), strict=True))
        check_picks(self.k, q=x, **tensors)
        return out, out_positions

    def _project_queries(self, q_lora: Tensor, ready: Event | None) -> Tensor:
        if ready is not None:
            torch.cuda.current_stream(q_lora.device).wait_event(ready)
        q: Tensor = self.wq_b(q_lora).unflatten(1, (self.num_heads, HEAD_DIM))
        return q

    def _prepare_queries(
        self, q: Tensor, weights: Tensor, positions: Tensor, q_indptr: Tensor | None, format: str, out: PreparedQueries
    ) -> None:
        kvsieve.prepare_queries(
            q, weights, positions, self.rotation, format=format,
            tokens_per_key=self.tokens_per_key, power_of_two_scales=self.power_of_two_scales, q_indptr=q_indptr,
            out=out,
        )  # fmt: skip

    # PyTorch's hooks.

    def _loader(self) -> Loader:
        return Loader(self._name, dict(self.named_parameters()), self._sources, self._block_size)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        self._loader().translate(state_dict, prefix, require_all=False)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._move_table()
        return self

    def _move_table(self, _incompatible_keys: object = None) -> None:
        weight, table = self.weights_proj.weight, self.rotation.table
        if table is not None and (weight.device, is_fake(weight)) != (table.device, is_fake(table)):
            self.rotation = self.rotation._replace(table=self._rope.table(weight))
