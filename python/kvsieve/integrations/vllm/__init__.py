"""Makes vLLM's sparse layers prepare, pick and attend with kvsieve."""

import functools

from kvsieve.integrations._versions import require_host


@functools.cache
def enable() -> None:
    """Changes this process, before it builds a model. vLLM's plug-in loader calls this in each of its processes."""
    require_host("vllm")
    from . import _install

    _install.install()
