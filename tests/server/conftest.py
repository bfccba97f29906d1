import pytest

from support.api import PATIENT, SMOLLM, Api
from support.checkpoints import tiny_checkpoint
from support.servers import serve


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def tiny_api(tiny):
    """Its small steps and pool make prompts split and requests be preempted."""
    flags = (
        *("--served-model-name", "tiny", "alias", "--dtype", "float32", "--enable-prompt-tokens-details"),
        *("--max-model-len", 256, "--num-gpu-blocks-override", 64, "--max-num-batched-tokens", 32),
    )
    with serve(tiny, *flags, *PATIENT) as server:
        yield Api(server)


@pytest.fixture
def api(tiny_api):
    """Whatever a test sends, no rank restarts, the server logs no error, and nothing stays held."""
    yield tiny_api
    tiny_api.wait_until_empty()
    assert tiny_api.server.status()["last_failure"] is None
    assert "ERROR" not in tiny_api.server.log


@pytest.fixture(scope="module")
def smollm():
    flags = ("--max-model-len", 2048, "--num-gpu-blocks-override", 256, "--tool-call-parser", "hermes")
    with serve(SMOLLM, *flags) as server:
        yield Api(server)
