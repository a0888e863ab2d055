"""Other projects' calls, under their own names and signatures, as thin shims over kvsieve's.

A program moves over by changing its import, as in `from kvsieve.compat import deep_gemm`. There is a module for each
project: `deep_gemm`, `aiter`, `flashinfer`, `flash_mla` and `sglang`.
"""

from kvsieve._core.lazy import lazy_submodules

__getattr__ = lazy_submodules(__name__)
