import os

import pytest
import torch

from support.checkpoints import tiny_checkpoint


def pytest_runtest_setup(item):
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if item.get_closest_marker("gpu") and (interpreted or not torch.cuda.is_available()):
        pytest.fail("This test needs a GPU, and TRITON_INTERPRET=0: run `make test-gpu`.", pytrace=False)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return lambda family: tiny_checkpoint(family, tmp_path_factory.getbasetemp())
