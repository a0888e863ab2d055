"""What the indexer layers have in common: all but their projections, and what they pick."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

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
from kvsieve.nn._families import Family
from kvsieve.nn._loading import Loader, Sources
from kvsieve.nn._rotation import RopeSettings
from kvsieve.nn._streams import check_streams, forked

_MAX_HEADS = 128
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_BLOCK_SIZE = (128, 128)
_PICKING_NAMES = (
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

    tokens_per_key = 1
    head_dim = HEAD_DIM
    keep = (0, 0)  # as the call that picks takes it
    # The roles of a layer, which differ only in DeepSeek-V4.1.
    owns_keys = True
    publishes_candidates = False
    uses_candidates = False
    num_candidates = 0
    candidate_size = 8

    _latent_size: int | None = None  # if its keys come from latents, and not from the hidden states
    _pooling: str | None = None
    _sources: ClassVar[Sources] = {}
    _lacks: ClassVar[tuple[str, ...]] = ("token_table",)  # keywords of `forward`

    def __init__(
        self, family: Family, config: Config, rope: RopeSettings | None, device: DeviceLike, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self._name = type(self).__name__
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in _DTYPES:
            raise TypeError(f"{self._name}: dtype is {dtype}, expected torch.float32, torch.float16 or torch.bfloat16")
        self.hidden_size = config.size("hidden_size")
        has_q_lora = family.needs_q_lora or (family.has_weights and config.get("q_lora_rank") is not None)
        self.q_lora_rank = config.size("q_lora_rank") if has_q_lora else None
        self.num_heads, self.k = config.size(family.heads_key, _MAX_HEADS), config.size(family.picks_key, MAX_K)
        self.power_of_two_scales, self._has_weights = family.power_of_two_scales, family.has_weights
        if family.has_weights:
            rank = self.q_lora_rank or self.hidden_size
            self.wq_b = nn.Linear(rank, self.num_heads * HEAD_DIM, bias=False, device=device, dtype=dtype)
            self.weights_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False, device=device, dtype=dtype)

        rows, columns = config.section("quantization_config").get("weight_block_size", _BLOCK_SIZE)
        self._block_size = (rows, columns)
        # The table is no buffer: a cast must not round it, and a move must not give each layer a copy.
        self._rope = rope
        interleaved = config.get("indexer_rope_interleave", family.interleaved)
        if interleaved is None:
            raise config.error("config has no indexer_rope_interleave, expected True or False for this model")
        table = None if rope is None else rope.table(torch.empty(0, device=device))
        self.rotation = kvsieve.Rotation(
            table, bool(interleaved), family.rope_last, family.hadamard, family.v41_rounding
        )
        self.register_load_state_dict_post_hook(Indexer._move_table)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def forward(
        self,
        x: Tensor,
        q_lora: Tensor | None,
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
        token_table: Tensor | None = None,
        token_page_size: int = 64,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Stores the rows' keys, and returns the slots of the k keys that each row picks, as `index_topk` does.

        A layer with pooled keys returns what `index_topk_pooled` does, and MiniMax-M3's what `index_topk_blocks` does.

        Args:
            x: the hidden states [T, hidden_size], in the layer's dtype unless autocast is on.
            q_lora: the attention's normalised low-rank queries [T, q_lora_rank], or None if q_lora_rank is None.
            positions: int32 or int64 [T], each token's place in its request. A row whose position is -1 is padding.
            cache: an FP8 or FP4 cache, as `new_cache` makes it, or one without scales.
            state, state_rows, prefix_lens: as in `kvsieve.Compressor`, for a layer that pools tokens; see `new_state`.
            skip_compressor: leaves out the key branch, for keys that `write_keys` has stored already.
            streams: side streams for the key, weight and query branches, in that order. A branch without one runs on
                the current stream, and all are joined before the picks are made.
            q_lora_ready: an event that the query branch waits for before it reads q_lora.
            return_positions: returns (slots, positions), where positions count a request's keys.
            block_table, q_indptr, table_rows, max_seq_len, layout, out, out_positions, workspace, prefix_groups: as in
                `index_topk`.
            latents: for a layer of DeepSeek-V4.1 that owns keys, the `out` of `prepare_latents`.
            candidates, out_candidates: int32 [T, num_candidates], for one that uses or publishes candidates.
            token_table, token_page_size: as in `index_topk_pooled`.
        """
        self._check_input("x", x, self.hidden_size)
        query_source = self._query_source(x, q_lora, positions)
        check_streams(self._name, x.device, streams, q_lora_ready)
        stores_keys = self.owns_keys and not skip_compressor
        self._check_roles(x, latents, candidates, out_candidates, stores_keys)
        compressor = self._compressor(state, state_rows, prefix_lens) if stores_keys else None
        source = x if latents is None else latents
        paging: dict[str, Any] = {"q_indptr": q_indptr, "table_rows": table_rows, "layout": layout}
        picking = {
            **paging, "max_seq_len": max_seq_len, "out": out, "out_positions": out_positions, "workspace": workspace,
            "prefix_groups": prefix_groups, "candidates": candidates, "out_candidates": out_candidates,
            "token_table": token_table,
        }  # fmt: skip
        self._complete(x, cache, block_table, picking, return_positions, token_page_size)
        format = format_of(self._name, cache)
        prepared = empty_queries(x, x.shape[0], self.num_heads, format, self.head_dim)

        if streams:
            with forked(x.device, streams) as branches:
                if stores_keys:
                    with torch.cuda.stream(branches.keys):
                        self._store_keys(source, positions, cache, block_table, compressor, paging)
                with torch.cuda.stream(branches.weights):
                    weights = self._project_weights(x)
                with torch.cuda.stream(branches.queries):
                    q = self._await_queries(query_source, positions, q_lora_ready)
                    if weights is not None and branches.weights != branches.queries:
                        branches.queries.wait_stream(branches.weights)
                        weights.record_stream(branches.queries)
                    self._prepare_queries(q, weights, positions, q_indptr, format, prepared)
        elif not stores_keys:
            weights = self._project_weights(x)
            q = self._await_queries(query_source, positions, q_lora_ready)
            self._prepare_queries(q, weights, positions, q_indptr, format, prepared)
        else:
            if (both := self._project_at_once(x)) is not None:
                (q, keys), weights = both, None
            else:
                keys, weights = self._project_keys(source), self._project_weights(x)
                q = self._await_queries(query_source, positions, q_lora_ready)
            if q.dtype != keys.dtype:  # under autocast
                q = q.to(keys.dtype)
            kvsieve.prepare_step(
                q, weights, cache, keys, positions, block_table, self._norm(), self.rotation,
                compressor=compressor, power_of_two_scales=self.power_of_two_scales,
                tokens_per_key=self.tokens_per_key, pooling=self._pooling, q_norm=self._query_norm(), out=prepared,
                **paging,
            )  # fmt: skip

        self._pick(prepared, cache, block_table, picking)
        picks: Tensor = picking["out"]
        return (picks, picking["out_positions"]) if return_positions else picks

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

    def _weight(self) -> Tensor:
        """One with the layer's dtype and device."""
        return self.weights_proj.weight

    def _project_queries(self, source: Tensor, positions: Tensor) -> Tensor:
        """[T, H, D] from q_lora, or else from the hidden states."""
        q: Tensor = self.wq_b(source).unflatten(1, (self.num_heads, self.head_dim))
        return q

    def _project_at_once(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The queries and the keys, if one product gives both."""
        return None

    def _query_norm(self) -> kvsieve.Norm | None:
        return None

    def _picks_shape(self) -> tuple[int, ...]:
        """Of one row."""
        return (self.k,)

    def _check_picking(self, x: Tensor, cache: Tensor, block_table: Tensor, picking: dict[str, Any]) -> None:
        """Raises what `_pick` would, so that no key is stored by a call that it would refuse."""
        tensors = {name: picking.get(name) for name in _PICKING_NAMES}
        check_picks(self._picks_shape()[-1], q=x, cache=cache, block_table=block_table, **tensors)

    def _pick(self, prepared: PreparedQueries, cache: Tensor, block_table: Tensor, picking: dict[str, Any]) -> None:
        kvsieve.index_topk(
            prepared.q, cache, prepared.weights, prepared.seq_lens, block_table, self.k,
            candidate_size=self.candidate_size, keep=self.keep, **picking,
        )  # fmt: skip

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
        weight = self._weight()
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
            pooling=self._pooling, **paging,
        )  # fmt: skip

    def _query_source(self, x: Tensor, q_lora: Tensor | None, positions: Tensor) -> Tensor:
        if self.q_lora_rank is None:
            if q_lora is not None:
                raise ValueError(f"{self._name}: got q_lora, expected None since its queries come from x")
            return x
        source = cast(Tensor, q_lora)
        self._check_input("q_lora", source, self.q_lora_rank, x.shape[0])
        return source

    def _complete(
        self,
        x: Tensor,
        cache: Tensor,
        block_table: Tensor,
        picking: dict[str, Any],
        needs_positions: bool,
        token_page_size: int,
    ) -> None:
        """Makes `picking` the checked keywords of the call that picks, with its outputs."""
        if picking["max_seq_len"] is not None and as_int(self._name, "max_seq_len", picking["max_seq_len"]) < 0:
            raise ValueError(f"{self._name}: max_seq_len is {picking['max_seq_len']}, expected 0 or more")
        optional = tuple(picking[name] for name in _PICKING_NAMES)
        check_tensors(self._name, ("cache", "block_table", *_PICKING_NAMES), (cache, block_table), optional)
        for name in ("out", "out_positions") if needs_positions else ("out",):
            if picking[name] is None:
                picking[name] = x.new_empty(x.shape[0], *self._picks_shape(), dtype=torch.int32)
        for name in self._lacks:
            if picking.pop(name) is not None:
                given = "return_positions" if name == "out_positions" and needs_positions else name
                raise ValueError(f"{self._name}: got {given}, which this layer does not take")
        if "token_table" in picking:
            picking["token_page_size"] = token_page_size
        self._check_picking(x, cache, block_table, picking)

    def _project_weights(self, x: Tensor) -> Tensor | None:
        return self.weights_proj(x) if self._has_weights else None

    def _await_queries(self, source: Tensor, positions: Tensor, ready: Event | None) -> Tensor:
        if ready is not None:
            torch.cuda.current_stream(source.device).wait_event(ready)
        return self._project_queries(source, positions)

    def _prepare_queries(
        self,
        q: Tensor,
        weights: Tensor | None,
        positions: Tensor,
        q_indptr: Tensor | None,
        format: str,
        out: PreparedQueries,
    ) -> None:
        kvsieve.prepare_queries(
            q, weights, positions, self.rotation, format=format,
            tokens_per_key=1 if self._pooling else self.tokens_per_key, power_of_two_scales=self.power_of_two_scales,
            q_indptr=q_indptr, q_norm=self._query_norm(), out=out,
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
        weight, table = self._weight(), self.rotation.table
        if self._rope is None or table is None:
            return
        if (weight.device, is_fake(weight)) != (table.device, is_fake(table)):
            self.rotation = self.rotation._replace(table=self._rope.table(weight))
