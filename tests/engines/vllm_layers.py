"""Runs steps through vLLM's own attention layers, metadata builders and worker wrapper, on caches of random tokens.

The model's description and the ranks are made up. PyTorch stands in for the CUDA kernels that vLLM's code would call.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton_on_cpu
from steps import offsets
from vllm.config import CUDAGraphMode, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as indexer_backend
from vllm.v1.worker import workspace
from vllm.v1.worker.worker_base import WorkerWrapperBase

CPU = torch.device("cpu")
MAX_LEN, MAX_ROWS, REQUESTS = 1024, 64, 4


@contextlib.contextmanager
def server(hf_config, *, ranks=1, cache_dtype="auto", block_size=64, drafts=0):
    """Yields the configuration of the last of so many ranks."""
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.kernel_config.enable_jit_warmup = False
    config.attention_config.sparse_mla_prefill_workspace_factor = 4
    config.cache_config.cache_dtype, config.cache_config.block_size = cache_dtype, block_size
    config.parallel_config.tensor_parallel_size = ranks
    config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs = MAX_ROWS, 8
    config.model_config = mock.Mock(
        hf_config=hf_config, hf_text_config=hf_config, max_model_len=MAX_LEN, dtype=torch.bfloat16, architectures=[],
        get_num_attention_heads=lambda _: hf_config.num_attention_heads // ranks,
    )  # fmt: skip
    if drafts:
        config.speculative_config = mock.Mock(
            num_speculative_tokens=drafts, enable_adaptive_verification=False, max_num_new_slots_for_drafting=0,
            use_dspark=lambda: False,
        )  # fmt: skip
    group = SimpleNamespace(world_size=ranks, rank_in_group=ranks - 1)
    with (
        mock.patch.object(parallel_state, "_TP", group),
        mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(CPU)),
        triton_on_cpu.as_on_a_gpu(),
        mock.patch.object(indexer_backend, "num_compute_units", lambda index: 132),
        mock.patch.object(indexer_backend, "_supports_native_decode", lambda next_n: True),
        mock.patch.object(indexer_backend, "_supports_varlen_paged_mqa_logits", lambda: False),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        mock.patch("torch.Event"),
        mock.patch("torch.cuda.Event"),
        mock.patch("torch.Stream"),
        set_current_vllm_config(config),
        torch.no_grad(),
    ):
        yield config


@contextlib.contextmanager
def in_bfloat16():
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def load(config, model, build=lambda: None):
    """Takes a worker through the calls in which it gets its device and loads `model`."""
    wrapper = WorkerWrapperBase()
    wrapper.vllm_config = config
    wrapper.worker = SimpleNamespace(
        vllm_config=config, device=CPU, init_device=lambda: None, load_model=build, get_model=lambda: model
    )
    wrapper.init_device()
    wrapper.load_model()


def randomise(module):
    for parameter in module.parameters():
        values = torch.randn(parameter.shape)
        parameter.copy_(1 + values / 5 if parameter.ndim == 1 else values * parameter.shape[-1] ** -0.5)


def new_pages(pages, page_size, width, dtype):
    """As in vLLM's pool, other layers' pages lie between a layer's."""
    return torch.zeros(pages, 2, page_size, width, dtype=dtype)[:, 1]


class Paging:
    """One group of caches. Every request has its own shuffled pages, but for a first one from the prefix cache."""

    def __init__(self, block_size):
        self.block_size, self.blocks = block_size, REQUESTS * -(-MAX_LEN // block_size) + 1
        self.table = (torch.randperm(self.blocks - 1) + 1).view(REQUESTS, -1).int()
        self.table[1, 0] = self.table[0, 0]
        self._bounds, self._tokens = (
            torch.zeros(REQUESTS + 1, dtype=torch.int32),
            torch.zeros(REQUESTS, dtype=torch.int32),
        )
        self._slots = torch.zeros(MAX_ROWS, dtype=torch.int64)

    def slots(self, requests, positions, tokens_per_key=1):
        page_size = self.block_size // tokens_per_key
        return self.table[requests, positions // page_size].long() * page_size + positions % page_size

    def describe(self, step):
        """The runner keeps a step's bounds, lengths and slots in the same buffers for every step."""
        count, real = len(step.rows), len(step.requests)
        bounds = self._bounds[: count + 1].copy_(offsets(step.rows))
        tokens = self._tokens[:count].copy_(torch.tensor(step.tokens))
        self._slots.fill_(-1)[:real] = self.slots(step.requests, step.positions[:real])
        return CommonAttentionMetadata(
            query_start_loc=bounds, query_start_loc_cpu=bounds, seq_lens=tokens, seq_lens_cpu_upper_bound=tokens,
            num_reqs=count, num_actual_tokens=step.counted_rows, max_query_len=max(step.rows),
            max_seq_len=max(step.tokens), block_table_tensor=self.table[:count], positions=step.positions,
            slot_mapping=self._slots[: len(step.positions)],
        )  # fmt: skip


class Step:
    """Requests of (rows, tokens). A full graph's metadata counts its padding, and a piecewise graph's does not."""

    def __init__(self, *requests, padding=0, graph="NONE"):
        self.rows, self.tokens = map(list, zip(*requests, strict=True))
        self.requests = torch.arange(len(requests)).repeat_interleave(torch.tensor(self.rows))
        self.positions = torch.cat([*(torch.arange(end - n, end) for n, end in requests), torch.full((padding,), 7)])
        self.counted_rows = len(self.positions if graph == "FULL" else self.requests)
        self.graph = CUDAGraphMode[graph]
        self.hidden = torch.randn(len(self.positions), 128, generator=torch.Generator().manual_seed(1)).bfloat16()

    def running(self, config, metadata, slots=None):
        mode = {"cudagraph_runtime_mode": self.graph}
        return set_forward_context(metadata, config, slot_mapping=slots, **mode)


def attention(q, keys, scale, sink=None):
    """One row's heads over its keys, in float64."""
    logits = q.double() @ keys.double().T * scale
    if sink is not None:
        logits = torch.cat([logits, sink[:, None].double()], 1)
    return logits.softmax(1)[:, : len(keys)] @ keys[:, :512].double()


def without_flash_attention():
    """vLLM's module refuses to be imported without its CUDA extensions."""
    for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules.setdefault(name, mock.MagicMock())
