"""vLLM's flags that oarlock has no setting for: accepted where that changes no answer, and else refused."""

from typing import Any

from oarlock.config.errors import StartError

IGNORED_SWITCHES = (
    "--async-scheduling",
    "--disable-cascade-attn",
    "--disable-chunked-mm-input",
    "--disable-fastapi-docs",
    "--disable-frontend-multiprocessing",
    "--disable-hybrid-kv-cache-manager",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",
    "--enable-expert-parallel",
    "--enable-request-id-headers",
    "--enable-server-load-tracking",
    "--enable-ssl-refresh",
    "--skip-mm-profiling",
    "--trust-remote-code",  # none is ever run: a model that needs some is refused when it loads
    "--use-tqdm-on-load",
)
IGNORED_OPTIONS = (
    "--api-server-count",
    "--attention-backend",
    "--compilation-config",
    "--disable-access-log-for-endpoints",
    "--distributed-executor-backend",
    "--guided-decoding-backend",
    "--long-prefill-token-threshold",
    "--max-cudagraph-capture-size",
    "--max-log-len",
    "--max-parallel-loading-workers",
    "--max-seq-len-to-capture",
    "--mm-encoder-tp-mode",
    "--mm-processor-cache-gb",
    "--mm-processor-cache-type",
    "--moe-backend",
    "--optimization-level",
    "--performance-mode",
    "--prefix-caching-hash-algo",
    "--safetensors-load-strategy",
    "--stream-interval",
    "--swap-space",
    "--uvicorn-log-level",
)
# Each with the values that ask for what oarlock does anyway.
LIMITED_OPTIONS: dict[str, tuple[str, ...]] = {
    "--chat-template-content-format": ("auto",),
    "--config-format": ("auto", "hf"),
    "--convert": ("auto", "none"),
    "--cpu-offload-gb": ("0", "0.0"),
    "--data-parallel-size": ("1",),
    "--kv-cache-dtype": ("auto",),
    "--logprobs-mode": ("raw_logprobs",),
    "--model-impl": ("auto", "vllm"),
    "--pipeline-parallel-size": ("1",),
    "--quantization": ("None",),
    "--response-role": ("assistant",),
    "--runner": ("auto", "generate"),
    "--task": ("auto", "generate"),
    "--tokenizer-mode": ("auto", "hf"),
}
REFUSED = {
    "--enable-lora": "merge the adapter into the checkpoint",
    "--lora-modules": "merge the adapter into the checkpoint",
    "--speculative-config": "oarlock has no speculative decoding",
    "--kv-transfer-config": "oarlock does not split prefill from decode",
    "--logits-processors": "oarlock loads no plug-ins",
    "--middleware": "oarlock loads no plug-ins",
    "--tool-parser-plugin": "oarlock loads no plug-ins",
    "--rope-scaling": "put it in --hf-overrides",
    "--tokenizer-revision": "give --tokenizer a folder that holds that revision",
    "--hf-token": "set HF_TOKEN",
}


def check_vllm_flags(given: dict[str, Any]) -> list[str]:
    """Returns the flags that were given and have no effect."""
    for flag, value in given.items():
        if flag in REFUSED and value is not False:
            raise StartError(f"{flag} is not supported: {REFUSED[flag]}.")
        if flag in LIMITED_OPTIONS and value not in LIMITED_OPTIONS[flag]:
            raise StartError(
                f"{flag} {value} is not supported; only {' or '.join(LIMITED_OPTIONS[flag])} is."
            )
    return [flag for flag in given if flag in IGNORED_SWITCHES + IGNORED_OPTIONS]
