"""The entry points that SGLang and vLLM call in each of their processes.

Both engines load every installed plug-in. These lie outside the `kvsieve` package so that, unless KVSIEVE_PLUGIN=1
asks for it, an engine neither imports kvsieve nor loads its library.
"""

import os


def sglang() -> None:
    # SGLang logs a plug-in's exception and then serves without it. Only SystemExit gets past its loader.
    try:
        if _is_wanted():
            from kvsieve.integrations.sglang import enable

            enable()
    except Exception as error:
        raise SystemExit(f"kvsieve's SGLang plug-in cannot start: {error}") from error


def vllm() -> None:
    if _is_wanted():
        from kvsieve.integrations.vllm import enable

        enable()


def _is_wanted() -> bool:
    value = os.environ.get("KVSIEVE_PLUGIN") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"KVSIEVE_PLUGIN is {value!r}, expected 0 or 1")
    return value == "1"
