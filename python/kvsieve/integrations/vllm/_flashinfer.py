"""What vLLM's registry gives for FLASHINFER_MLA_SPARSE_SM90. The cache and the metadata stay vLLM's."""

from vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm90 import (
    FlashInferMLASparseSM90Backend,
    FlashInferMLASparseSM90Impl,
)

from ._attention import SparseAttention


class Impl(SparseAttention, FlashInferMLASparseSM90Impl):  # type: ignore[misc]
    pass


class Backend(FlashInferMLASparseSM90Backend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
