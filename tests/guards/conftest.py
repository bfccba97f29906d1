import asyncio

import pytest
import uvloop

from support.checkpoints import tiny_checkpoint
from support.servers import serve


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine on a loop that lasts as long as the module's pools."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner.run


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """Two special tokens that nothing uses become markers, as Qwen3 has."""
    folder = tiny_checkpoint("qwen2_5_vl", tmp_path_factory.mktemp("checkpoints"))
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        text = file.read_text().replace("<|video_pad|>", "</think>").replace("<|endoftext|>", "<tool_call>")
        file.write_text(text)
    return folder


@pytest.fixture(scope="session")
def server(vision_checkpoint):
    """Steps of 64 tokens and a pool of 512: images are split over steps, and requests are preempted."""
    flags = (
        *("--served-model-name", "tiny", "--dtype", "float32", "--kernels", "reference", "--num-threads", 1),
        *("--max-num-batched-tokens", 64, "--num-gpu-blocks-override", 32, "--max-model-len", 480),
        *("--enable-prompt-embeds", "--enable-prompt-tokens-details"),
        *("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"),
    )
    with serve(vision_checkpoint, *flags) as server:
        yield server
