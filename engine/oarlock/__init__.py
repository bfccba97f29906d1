"""An LLM inference engine whose tensor-parallel groups heal in seconds.

Every process of the engine imports this package, so the Python API is loaded only when it is asked for.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock.llm import (
        LLM,
        CompletionOutput,
        Logprob,
        RequestOutput,
        SamplingParams,
        StructuredOutputsParams,
    )

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
    return getattr(importlib.import_module("oarlock.llm"), name)
