"""What to run: a setup's name gives its model and its engine's settings, and a job is one engine of a setup."""

import fnmatch
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

STOCK, OURS = SIDES = ("stock", "kvsieve")
PARTS = ("time", "repeat", "check")
PUBLISHED = ("v32-h16-fp8", "v32-h128-fp8", "v32-h16-bf16", "v32-h128-bf16")

LAYERS = 4
CHUNK = 8192  # of a prefill, in tokens
BATCH, KEYS, LONG_KEYS = 32, 32768, 131072

_NAME = re.compile(
    r"(v32|glm5|v4|v41|glmflash|longcat|qwen|minimax)-h(6|8|12|16|24|32|64|128)-(fp8|bf16)(-mtp)?(-http)?"
)
_HEADS_A_KEY_HEAD = {"qwen": 12, "minimax": 16}
_FIXED_ARGUMENTS = ("model_path", "host", "port", "admin_api_key")


@dataclass(frozen=True)
class Setup:
    family: str
    heads: int
    cache: str
    speculates: bool
    over_http: bool

    @staticmethod
    def named(name: str) -> "Setup":
        if not (match := _NAME.fullmatch(name)):
            raise ValueError(f"{name!r} is no setup, expected a name like {_NAME.pattern}")
        setup = Setup(match[1], int(match[2]), match[3], bool(match[4]), bool(match[5]))
        if setup.is_v4 and (setup.cache != "fp8" or setup.speculates):
            raise ValueError(f"{name!r} is no setup: a V4 model has an FP8 cache and no MTP layer")
        if setup.speculates and setup.family not in ("v32", "glm5"):
            raise ValueError(f"{name!r} is no setup: this model has no MTP layer here")
        if setup.family == "glmflash" and setup.cache != "bf16":
            raise ValueError(f"{name!r} is no setup: kvsieve reads this model's cache in bfloat16 only")
        if (setup.heads % 6 == 0) != (setup.family == "qwen"):
            raise ValueError(f"{name!r} is no setup: qwen has 6, 12 or 24 heads, and the others a power of two")
        return setup

    @property
    def key_heads(self) -> int | None:
        """Of grouped-query attention."""
        return max(self.heads // _HEADS_A_KEY_HEAD[self.family], 1) if self.family in _HEADS_A_KEY_HEAD else None

    @property
    def is_v4(self) -> bool:
        return self.family in ("v4", "v41")

    @property
    def model(self) -> str:
        """Setups with the same weights have the same name here."""
        return f"{self.family}-h{self.heads}{'-mtp' if self.speculates else ''}"


@dataclass(frozen=True)
class Job:
    setup_name: str
    side: str
    parts: Sequence[str]
    given_arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.setup_name}.{self.side}"

    @property
    def setup(self) -> Setup:
        return Setup.named(self.setup_name)

    @property
    def pool_tokens(self) -> int:
        """Timing keeps the whole batch in the prefix cache."""
        return (BATCH + 3 if "time" in self.parts else 2) * (KEYS + 512)

    @property
    def gibibytes(self) -> float:
        """About what the engine takes of the GPU's memory: its context, weights, a chunk's activations and pool."""
        setup = self.setup
        layer_bytes = 132 + (656 if setup.cache == "fp8" else 1152)
        if setup.key_heads:
            values = 64 + setup.key_heads * 512 if setup.family == "qwen" else 128 + setup.key_heads * 256
            layer_bytes = values * (1 if setup.cache == "fp8" else 2)
        token_bytes = (LAYERS + setup.speculates) * layer_bytes
        return 6 + setup.heads / 18 + 1.5 * setup.speculates + self.pool_tokens * token_bytes / 2**30

    def engine_arguments(self) -> dict[str, Any]:
        arguments = {
            "kv_cache_dtype": "fp8_e4m3" if self.setup.cache == "fp8" else "bfloat16",
            "context_length": 163840,
            "chunked_prefill_size": CHUNK,
            "max_running_requests": BATCH,
            "max_total_tokens": self.pool_tokens,
            "mem_fraction_static": 0.9,
            "cuda_graph_bs_decode": [1, 4, BATCH],
            "disable_prefill_cuda_graph": True,
            "disable_flashinfer_autotune": True,
            "skip_tokenizer_init": True,
            "sampling_backend": "pytorch",
            "grammar_backend": "none",
            "random_seed": 0,
            "log_level": "info",
            "decode_log_interval": 1000,
        }
        if self.setup.is_v4:
            arguments["swa_full_tokens_ratio"] = 1.0  # by default the windows' pool would be smaller than a chunk
        if self.setup.family in ("glmflash", "qwen"):
            arguments["max_mamba_cache_size"] = 16 * BATCH  # a request and each chunk of its prompt keep states
        if self.setup.speculates:
            arguments |= {
                "speculative_algorithm": "EAGLE",
                "speculative_num_steps": 3,
                "speculative_eagle_topk": 1,
                "speculative_num_draft_tokens": 4,
            }
        return arguments | self.given_arguments


def _argument(text: str) -> tuple[str, str, Any]:
    """Reads [GLOB:]NAME=VALUE. A value that is not JSON is a string."""
    if not (match := re.fullmatch(r"(?:([^:=]+):)?([\w-]+)=(.*)", text)):
        raise ValueError(f"--set {text!r} is not like [GLOB:]NAME=VALUE")
    glob, name = match[1] or "*", match[2].replace("-", "_")
    if name in _FIXED_ARGUMENTS:
        raise ValueError(f"--set {text!r}: the command chooses {name} itself")
    try:
        return glob, name, json.loads(match[3])
    except ValueError:
        return glob, name, match[3]


def plan(choices: Sequence[str], only: str | None, settings: Sequence[str]) -> list[Job]:
    """A choice is SETUP[:WORDS]. The words, or else those of `only`, narrow down its sides and its parts."""
    arguments = [_argument(text) for text in settings]
    jobs: dict[str, Job] = {}
    for choice in choices or PUBLISHED:
        name, _, listed = choice.partition(":")
        checked_side = None if Setup.named(name).family == "longcat" else OURS
        words = set((listed or only or "").split(",")) - {""}
        if unknown := words - {*SIDES, *PARTS}:
            raise ValueError(f"unknown word {min(unknown)!r}; choose from {', '.join(SIDES + PARTS)}")
        sides, parts = ([word for word in kind if word in words] or list(kind) for kind in (SIDES, PARTS))
        given = {argument: value for glob, argument, value in arguments if fnmatch.fnmatchcase(name, glob)}
        for side in sides:
            job = Job(name, side, [part for part in parts if side == checked_side or part != "check"], given)
            if job.name in jobs:
                raise ValueError(f"the {side} engine of {name} is named twice")
            if job.parts:
                jobs[job.name] = job
    if not jobs:
        raise ValueError("nothing to run: only an engine with the plug-in can be checked, and not with longcat")
    for glob, argument, _ in arguments:
        if not any(fnmatch.fnmatchcase(job.setup_name, glob) for job in jobs.values()):
            raise ValueError(f"--set {argument}: {glob!r} matches none of the setups")
    return list(jobs.values())
