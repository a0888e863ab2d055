"""Runs a step through SGLang's own pools, metadata and indexers. Only the model runner is made up."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton_on_cpu
from sglang.kernels.ops.attention.pad import seqlens_expand_triton
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_context, get_parallel
from steps import HEADS, K, offsets
from transformers import PretrainedConfig

LAYER = 1
PAGES = 80
TABLE_KEYS = 1024


@contextlib.contextmanager
def server(**arguments):
    """Publishes server arguments as a scheduler of one rank does."""
    defaults = {"device": "cpu", "dsa_prefill_backend": "fa3", "dsa_decode_backend": "fa3", "page_size": 64}
    ranks = {"tp_rank": 0, "attn_tp_rank": 0, "attn_cp_rank": 0, "attn_dcp_rank": 0, "pp_rank": 0}
    with (
        get_context().override_server_args(**defaults | arguments),
        get_parallel().override(**ranks),
        triton_on_cpu.as_on_a_gpu(),
        mock.patch("sglang.srt.layers.attention.dsa_backend.seqlens_expand_triton", _expand_lengths),
    ):
        yield


def _expand_lengths(*arguments):
    """SGLang's own kernel, past its check for CUDA tensors."""
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        return seqlens_expand_triton(*arguments)


def make_batch(step, mode):
    mode = ForwardMode[mode]
    rows = torch.tensor(step.rows, dtype=torch.int32)
    # While drafts are verified, a request's length does not count them yet.
    tokens = torch.tensor(step.tokens) - (rows if mode.is_target_verify() else 0)
    batch = ForwardBatch(
        mode, len(rows), input_ids=torch.zeros(step.num_rows), req_pool_indices=torch.arange(len(rows)) + 1,
        seq_lens=tokens, out_cache_loc=torch.zeros(step.num_rows, dtype=torch.int64), seq_lens_sum=int(tokens.sum()),
    )  # fmt: skip
    batch.seq_lens_cpu = tokens
    if not mode.is_decode():
        batch.extend_num_tokens, batch.extend_start_loc = step.num_rows, offsets(step.rows)[:-1]
        batch.extend_seq_lens, batch.extend_seq_lens_cpu = rows, step.rows
        batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = tokens - rows, (tokens - rows).tolist()
    return batch


def make_indexer(indexer_class=Indexer, *, head_dim=128, k=K, **config):
    return indexer_class(
        hidden_size=256, index_n_heads=HEADS, index_head_dim=head_dim, rope_head_dim=0, index_topk=k, q_lora_rank=128,
        max_position_embeddings=TABLE_KEYS, rope_theta=1e4, layer_id=LAYER, scale_fmt="ue8m0",
        config=SimpleNamespace(**config),
    )  # fmt: skip


def build_model(model):
    """Hands `model` to SGLang's loader as the one that it has built."""
    with mock.patch.object(loader, "get_model_architecture", return_value=(lambda **_: model, None)):
        return loader._initialize_model(SimpleNamespace(hf_config=None), SimpleNamespace(draft_model_idx=None))


def finish_loading(runner):
    """Takes a runner through the call that follows the loading of its model."""
    steps = (
        "check_layer_types_hybrid_swa_split", "prepare_moe_topk", "resolve_layer_indices", "install_megakernel",
        "configure_model_trie_output_heads", "allocate_mega_moe_buffers",
    )  # fmt: skip
    with mock.patch.multiple(model_runner, **dict.fromkeys(steps, mock.DEFAULT)):
        model_runner.ModelRunner._prepare_loaded_model(runner)


def without_pinned_memory():
    def unpinned(make):
        return lambda *given, pin_memory=False, **others: make(*given, **others)

    return mock.patch.multiple(torch, tensor=unpinned(torch.tensor), zeros=unpinned(torch.zeros))


@contextlib.contextmanager
def running(backend):
    """The context of a layer's `forward` on one rank."""
    groups = dict.fromkeys(("tp_group", "attn_tp_group"), mock.Mock(world_size=1))
    with forward_context(ForwardContext(backend)), get_parallel().override(**groups), torch.no_grad():
        yield


@contextlib.contextmanager
def building_layers():
    with (
        set_default_torch_dtype(torch.bfloat16),
        mock.patch("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", lambda *given: get_rope(*given[:-1])),
        mock.patch("sglang.srt.layers.rotary_embedding.base._is_cpu", True),  # or it would import vLLM
    ):
        yield


def randomise(layer):
    for name, weight in layer.named_parameters():
        spread = 0.2 if "norm" in name else weight.shape[-1] ** -0.5
        weight.data.normal_(float(name.endswith("norm.weight")), spread)


def shuffled_slots(requests, page_size, length=TABLE_KEYS):
    """Gives requests 1 to 3 their own pages, and returns their slots by position."""
    pages = torch.randperm(3 * length // page_size).view(3, -1) + 1
    slots = (pages[:, :, None] * page_size + torch.arange(page_size)).flatten(1)
    requests.req_to_token[1:4] = slots
    return slots


def placed_batch(mode, requests, slots):
    """Returns a batch of requests of (rows, tokens), with its positions and slots, and each row's request."""
    rows, tokens = map(list, zip(*requests, strict=True))
    batch = make_batch(SimpleNamespace(rows=rows, tokens=tokens, num_rows=sum(rows)), mode)
    batch.positions = torch.cat([torch.arange(end - count, end) for count, end in requests])
    request_of_row = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows))
    batch.out_cache_loc = slots[request_of_row, batch.positions]
    return batch, request_of_row


def make_runner(model, config, *, heads=128, fp8_attention=False, fp4_indexer=False):
    dtype = torch.float8_e4m3fn if fp8_attention else torch.bfloat16
    pool = DSATokenToKVPool(
        PAGES * 64, 64, 512, dtype, 64, LAYER + 1, "cpu", 128, False, 656 if fp8_attention else 576,
        use_fp4_indexer=fp4_indexer,
    )  # fmt: skip
    sizes = SimpleNamespace(
        hf_config=config, context_len=TABLE_KEYS, num_attention_heads=heads, qk_nope_head_dim=128, kv_lora_rank=512,
        qk_rope_head_dim=64, dtype=torch.bfloat16,
    )  # fmt: skip
    return SimpleNamespace(
        device="cpu", page_size=64, model=model, model_config=sizes, token_to_kv_pool=pool, kv_cache_dtype=dtype,
        req_to_token_pool=ReqToTokenPool(16, TABLE_KEYS, "cpu", False), is_draft_worker=False, runner_ids=None,
        hisparse_coordinator=None, max_running_requests=16, lora_manager=None,
    )  # fmt: skip


def make_backend(runner):
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        return DeepseekSparseAttnBackend(runner)


def make_config(architecture="DeepseekV32ForCausalLM", **others):
    return PretrainedConfig(
        architectures=[architecture], index_topk=K, index_head_dim=128, index_n_heads=HEADS, **others
    )


class Dsa:
    """The selection of DeepSeek-V3.2 or GLM-5, under `server`."""

    def __init__(self, indexer_class=Indexer, *, architecture="DeepseekV32ForCausalLM", fp8_attention=False, **config):
        self.indexer, is_fp4 = make_indexer(indexer_class, **config), indexer_class is not Indexer
        runner = make_runner(self.indexer, make_config(architecture), fp8_attention=fp8_attention, fp4_indexer=is_fp4)
        self.pool, self.requests, self.backend = runner.token_to_kv_pool, runner.req_to_token_pool, make_backend(runner)

    def load(self, step):
        cache, table = step.batch.cache, step.batch.block_table
        self.pool.get_index_k_with_scale_buffer(LAYER)[: len(cache)] = cache.flatten(1)
        self.requests.req_to_token[1 : len(table) + 1] = (table[:, :, None] * 64 + torch.arange(64)).flatten(1)

    def prepare(self, step, mode):
        self.load(step)
        batch = make_batch(step, mode)
        self.backend.init_forward_metadata(batch)
        return batch

    def pick(self, step, batch, *arguments, extra_rows=0, q=None, wrap=lambda method: method):
        is_prefill = batch.forward_mode.is_extend_without_speculative()
        method = wrap(self.indexer._get_topk_ragged if is_prefill else self.indexer._get_topk_paged)
        queries, weights = step.padded_queries(extra_rows)
        with forward_context(ForwardContext(self.backend)):
            metadata = self.backend.get_indexer_metadata(LAYER, batch)
            picks = method(batch, LAYER, queries if q is None else q, weights[:, :, None], metadata, *arguments)
        assert picks.shape == (len(weights), K)
        return picks

    def run(self, step, mode, *arguments, **keywords):
        return self.pick(step, self.prepare(step, mode), *arguments, **keywords)
