"""The Python API, shaped like vLLM's, on the server's own admission and journal."""

from oarlock.llm.llm import LLM
from oarlock.llm.outputs import CompletionOutput, Logprob, RequestOutput
from oarlock.llm.params import SamplingParams
from oarlock.server.grammar.constraint import StructuredOutputsParams

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]
