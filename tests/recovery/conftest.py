import pytest

from support.checkpoints import tiny_checkpoint
from support.faults import Faults


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))
