"""What vLLM's registry gives for FLASHMLA_SPARSE. The cache and the metadata stay vLLM's."""

from typing import Any

from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend, FlashMLASparseImpl

from ._attention import SparseAttention


class Impl(SparseAttention, FlashMLASparseImpl):  # type: ignore[misc]
    pass


class Backend(FlashMLASparseBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """vLLM has no sparse attention for Ampere and Ada, so kvsieve's runs there under this name."""
        return capability.major == 8 or bool(super().supports_compute_capability(capability))
