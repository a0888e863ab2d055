"""Which figures the pages show. Cases are chosen by regular expressions that match their whole names."""

from typing import NamedTuple

from ..harness.report import BASELINE


class Comparison(NamedTuple):
    """A line of the summary, and of the list of losses: how fast one contender is against another."""

    work: str
    against: str
    suite: str
    ours: str
    peer: str  # a contender, or BASELINE: ours on the case that each is compared with
    cases: str = ".*"
    in_readme: bool = False
    can_lose: bool = True  # whether being slower is a loss. Nothing beats a floor.


class Table(NamedTuple):
    """A line for each case. Those columns are shown that hold something."""

    suite: str
    columns: dict[str, str | tuple[str, str]]  # by header: a contender's figure, or the speed-up (ours, peer)
    cases: str = ".*"
    rate_of: str | None = None  # the contender whose TFLOP/s are shown


class Matrix(NamedTuple):
    """A cell for each case, which holds our figure and the peer's. The two groups in `cases` give its place."""

    suite: str
    ours: str
    peer: str
    cases: str
    corner: str
    header: str = "{}"  # of a column, from its group


class Means(NamedTuple):
    """A line for each value of the group in `cases`: the geometric mean of our speed-ups against each peer."""

    suite: str
    ours: str
    peers: dict[str, str]  # by header
    cases: str
    corner: str


_CHAIN = "the chain"
_USUAL_DECODE = r"mooncake-b\d+|\d+x\d+[KM]"
_SPARSE = ("kvsieve-sparse", "flashmla-sparse")
_FEW_HEADS, _MANY_HEADS = r".*-h(8|16)-.*", r".*-h(64|128)-.*"
# Beside FlashMLA.
_ANY_ROWS_PEERS = {"SGLang's Triton": "sglang-triton", "FlashInfer on pages of 1": "flashinfer-p1"}
_DECODE_PEERS = _ANY_ROWS_PEERS | {"FlashInfer's sparse decode": "flashinfer-sm90"}
_PREFILL_PEERS = _ANY_ROWS_PEERS | {"SGLang's Triton on unions": "sglang-unions"}
_MODELS = {"v41": "DeepSeek-V4.1", "minimax": "MiniMax-M3", "qwen": "Qwen3.8-Flash-Next", "glmflash": "GLM-5.3-Flash"}

# fmt: off
COMPARISONS = (
    Comparison("`index_topk`, decode", _CHAIN, "decode", "kvsieve", "chain", _USUAL_DECODE, in_readme=True),
    Comparison("`index_topk`, decode", "FlashInfer-Bench's baseline", "decode", "kvsieve", "flashinfer", _USUAL_DECODE),
    Comparison("`index_topk`, decode on a wide table", _CHAIN, "decode", "kvsieve-wide", "chain-wide", _USUAL_DECODE),
    Comparison("`index_topk`, decode with 32 heads", _CHAIN, "decode", "kvsieve", "chain", r".*-h32.*"),
    Comparison("`index_topk`, speculative decode", _CHAIN, "speculative", "kvsieve", "chain", r".*-n\d.*", True),
    Comparison("`index_topk`, prefill", _CHAIN, "prefill", "kvsieve", "chain", in_readme=True),
    Comparison("`index_topk`, prefill", "FlashInfer-Bench's baseline", "prefill", "kvsieve", "flashinfer"),
    Comparison("`index_topk`, padded prefill", "unpadded", "prefill", "kvsieve-padded", "kvsieve", can_lose=False),
    Comparison(
        "`index_topk` with prefix groups, on shared prefixes", _CHAIN, "prefix", "kvsieve-groups", "chain", r".*-s\d.*",
        in_readme=True,
    ),
    Comparison("`index_topk` without groups, on shared prefixes", _CHAIN, "prefix", "kvsieve", "chain", r".*-s\d.*"),
    Comparison("`index_topk` with prefix groups", "no groups", "prefix", "kvsieve-groups", "kvsieve"),
    Comparison("`index_topk`, untuned shapes", _CHAIN, "untuned", "kvsieve", "chain"),
    Comparison("`index_topk` on FP4", "FP8", "fp4", "kvsieve", BASELINE, r".*-fp4"),
    Comparison("`index_topk` on hard scores", "normal scores", "hard", "kvsieve", BASELINE, ".*/.*", can_lose=False),
    Comparison("`index_topk` on `portable`", "the read floor", "portable", "kvsieve", "floor", can_lose=False),
    Comparison(
        "a decode step: pick, then attend with 16 heads", "the chain + FlashMLA", "sparse_step", "kvsieve-step",
        "chain-step", in_readme=True,
    ),
    *(
        Comparison(
            f"a layer of {title}, {work}", "SGLang", f"layer_{model}", "kvsieve-layer", f"sglang-{model}-layer", cases,
            in_readme=True,
        )
        for model, title in _MODELS.items()
        for work, cases in (("decode", "mooncake.*"), ("prefill", r"\d+on.*"))
    ),
    Comparison("sparse attention, decode with 8 and 16 heads", "FlashMLA", "sparse_decode", *_SPARSE, _FEW_HEADS, True),
    Comparison("sparse attention, decode with 64 and 128", "FlashMLA", "sparse_decode", *_SPARSE, _MANY_HEADS, True),
    *(
        Comparison(f"sparse attention, {work} with {heads}, {picks}", "FlashMLA", suite, *_SPARSE, cases + end, shown)
        for work, suite, shown in (("prefill", "sparse_prefill", True), ("speculative", "sparse_speculative", False))
        for heads, cases in (("8 and 16 heads", _FEW_HEADS), ("more heads", _MANY_HEADS))
        for picks, end in (("picks alike", "-alike"), ("independent picks", "(?<!-alike)"))
    ),
    *(
        Comparison(f"sparse attention, {work}", against, f"sparse_{work}", "kvsieve-sparse", peer)
        for work, peers in (("decode", _DECODE_PEERS), ("prefill", _PREFILL_PEERS), ("speculative", _DECODE_PEERS))
        for against, peer in peers.items()
    ),
    Comparison("dense attention, long decode", "FlashMLA", "mla_long", "kvsieve-mla", "flashmla", in_readme=True),
    Comparison("dense attention, long decode", "FlashInfer", "mla_long", "kvsieve-mla", "flashinfer-mla"),
    Comparison("`topk` on given scores", "SGLang's top-k v2", "topk", "kvsieve-topk", "sglang-v2", in_readme=True),
    Comparison("MiniMax-M3's block selection", "SGLang", "minimax", "kvsieve-minimax", "sglang-minimax", ".*", True),
    Comparison("preparing 8,192 tokens", "a copy", "prepare_large", "kvsieve-prepare", "copy", can_lose=False),
    Comparison("`index_topk` on the CPU", "PyTorch", "cpu", "kvsieve", "torch"),
    Comparison("`topk` on the CPU", "PyTorch", "topk_cpu", "kvsieve-topk", "torch-topk"),
    Comparison("dense attention on the CPU", "PyTorch", "mla_cpu", "kvsieve-mla", "torch-mla"),
    Comparison("sparse attention on the CPU", "PyTorch", "sparse_cpu", "kvsieve-sparse", "torch-sparse"),
)
# fmt: on

_AGAINST_THE_CHAIN: dict[str, str | tuple[str, str]] = {
    "floor": "floor",
    "kvsieve": "kvsieve",
    _CHAIN: "chain",
    "speed-up": ("kvsieve", "chain"),
    "speed-up, wide table": ("kvsieve-wide", "chain-wide"),
    "DeepGEMM alone": "deepgemm",
    "DeepGEMM + FlashInfer": "flashinfer",
}
_AGAINST_FLASH_MLA: dict[str, str | tuple[str, str]] = {
    "kvsieve": "kvsieve-sparse",
    "FlashMLA": "flashmla-sparse",
    "speed-up": _SPARSE,
}
_LAYER: dict[str, str | tuple[str, str]] = {"kvsieve": "kvsieve-transformers", "untouched": "transformers"}


def _against_sglang(model: str) -> Table:
    ours, peer = "kvsieve-layer", f"sglang-{model}-layer"
    return Table(f"layer_{model}", {"kvsieve": ours, "SGLang": peer, "speed-up": (ours, peer)})


TABLES: dict[str, Table | Matrix | Means] = {
    "decode": Table("decode", _AGAINST_THE_CHAIN),
    "speculative": Table("speculative", _AGAINST_THE_CHAIN, r"(?!.*-k512).*"),
    "prefill": Table("prefill", _AGAINST_THE_CHAIN | {"kvsieve, padded": "kvsieve-padded"}, rate_of="kvsieve"),
    "prefix": Table(
        "prefix",
        {
            "with groups": "kvsieve-groups",
            "without": "kvsieve",
            _CHAIN: "chain",
            "speed-up": ("kvsieve-groups", "chain"),
        },
    ),
    "sparse_decode_means": Means(
        "sparse_decode",
        "kvsieve-sparse",
        {"FlashMLA": "flashmla-sparse"} | _DECODE_PEERS,
        r"(?:1|8|32|64|128)x32K-h(\d+)-fp8",
        "heads",
    ),
    "sparse_decode": Table("sparse_decode", _AGAINST_FLASH_MLA | _DECODE_PEERS),
    "sparse_speculative": Table("sparse_speculative", _AGAINST_FLASH_MLA | _DECODE_PEERS),
    "sparse_prefill": Table("sparse_prefill", _AGAINST_FLASH_MLA | _PREFILL_PEERS),
    "sparse_step": Table(
        "sparse_step",
        {
            "floor": "floor",
            "kvsieve": "kvsieve-step",
            "the chain + FlashMLA": "chain-step",
            "speed-up": ("kvsieve-step", "chain-step"),
        },
    ),
    **{f"layer_{model}": _against_sglang(model) for model in _MODELS},
    "mla_long": Table(
        "mla_long",
        {"floor": "floor", "kvsieve": "kvsieve-mla", "FlashMLA": "flashmla", "FlashInfer": "flashinfer-mla"},
        rate_of="kvsieve-mla",
    ),
    "topk": Matrix("topk", "kvsieve-topk", "sglang-v2", r"(\d+)x(\d+[KM](?:-k512)?)", "rows"),
    "minimax": Matrix("minimax", "kvsieve-minimax", "sglang-minimax", r"(\d+)x(\w+)-blocks", "batch", "{} blocks"),
    "swap": Table("swap", {"`swap_in`": "kvsieve-swap", "a copy": "plain-copy"}),
    "distributed": Table("distributed", {"merge": "kvsieve-merge"}),
    "transformers_time": Table("transformers_time", _LAYER | {"speed-up": ("kvsieve-transformers", "transformers")}),
    "transformers_memory": Table("transformers_memory", _LAYER),
}

PLOT_CAPTION = "Each decode case's time as a multiple of its read floor"
PLOT_SUITE, PLOT_CASES, PLOT_CONTENDERS = "decode", _USUAL_DECODE, ("floor", "kvsieve", "chain", "flashinfer")


def suites() -> list[str]:
    """Those that a page shows."""
    return list(dict.fromkeys(part.suite for part in (*COMPARISONS, *TABLES.values())))
