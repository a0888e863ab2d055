"""What vLLM's registry gives for FLASH_ATTN_MLA_SPARSE. The cache and the metadata stay vLLM's."""

from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend, FlashAttnMLASparseImpl

from ._attention import SparseAttention


class Impl(SparseAttention, FlashAttnMLASparseImpl):  # type: ignore[misc]
    pass


class Backend(FlashAttnMLASparseBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
