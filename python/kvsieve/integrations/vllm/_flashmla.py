"""What vLLM's registry gives for FLASHMLA_SPARSE. The cache and the metadata stay vLLM's."""

from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend, FlashMLASparseImpl

from ._attention import SparseAttention


class Impl(SparseAttention, FlashMLASparseImpl):  # type: ignore[misc]
    pass


class Backend(FlashMLASparseBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
