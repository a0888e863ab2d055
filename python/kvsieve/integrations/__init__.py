"""kvsieve inside other projects. Each module imports its host only when it is used, and changes nothing until asked."""

from kvsieve._core.lazy import lazy_submodules

__getattr__ = lazy_submodules(__name__)
