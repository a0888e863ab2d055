"""The suites, by the question that they answer. To add one, decorate a function with `@suite`, and list it here."""

from . import overhead
from .attention import suites as dense
from .distributed.suites import distributed
from .gqa.suites import gqa_attention, gqa_picks
from .harness.suite import Suite
from .indexer import suites as indexer
from .indexer.untuned import untuned
from .layer import suites as layer
from .model import suites as model
from .prepare import suites as prepare
from .selection import suites as selection
from .sparse import suites as sparse
from .swap.suites import swap

# By the name of the group.
QUESTIONS: dict[str, tuple[str, tuple[Suite, ...]]] = {
    "indexer": (
        "How fast are keys scored and picked?",
        (
            *(indexer.decode, indexer.speculative, indexer.prefill, indexer.prefix, indexer.fp4, indexer.scores),
            *(indexer.candidates, gqa_picks, indexer.hard, untuned, indexer.portable),
        ),
    ),
    "selection": ("How fast is top-k on given scores?", (selection.topk, selection.minimax)),
    "attention": (
        "How fast is attention?",
        (
            *(sparse.sparse_decode, sparse.sparse_speculative, sparse.sparse_variants, sparse.sparse_prefill),
            *(sparse.sparse_v41, sparse.sparse_step, gqa_attention, dense.mla_long),
        ),
    ),
    "models": (
        "How fast is a newer model's layer against SGLang's own?",
        (layer.layer_v41, layer.layer_minimax, layer.layer_qwen, layer.layer_glmflash),
    ),
    "layer": (
        "What does the rest of a sparse layer cost?",
        (
            prepare.prepare_small,
            prepare.prepare_large,
            swap,
            distributed,
            model.transformers_time,
            model.transformers_memory,
        ),
    ),
    "recorded": (
        "How fast are FlashInfer-Bench's batches?",
        (indexer.dsa, sparse.sparse_dsa, dense.mla_decode, dense.mla_prefill),
    ),
    "overhead": ("What does a call cost beside its kernels?", (overhead.host, overhead.scratch)),
    "no_gpu": ("How fast is the CPU?", (indexer.cpu, selection.topk_cpu, dense.mla_cpu, sparse.sparse_cpu)),
}

SUITES = {suite.name: suite for _, suites in QUESTIONS.values() for suite in suites}

GROUPS = {
    **{name: tuple(suite.name for suite in suites) for name, (_, suites) in QUESTIONS.items()},
    # What docs/performance.md shows. The most important come first, so that a run which is cut short has them.
    "published": (
        *("decode", "prefill", "speculative", "sparse_decode", "sparse_prefill", "sparse_speculative", "sparse_step"),
        *("layer_v41", "layer_minimax", "layer_qwen", "layer_glmflash"),
        *("topk", "minimax", "prefix", "untuned", "fp4", "mla_long", "swap", "distributed", "prepare_large"),
        *("portable", "hard", "cpu", "topk_cpu", "mla_cpu", "sparse_cpu", "transformers_time", "transformers_memory"),
    ),
}
