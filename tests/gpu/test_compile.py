"""Every kernel compiles for an H100, which needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import oarlock_kernels

pytestmark = pytest.mark.triton

H100_SHARED_BYTES = 227 * 1024


def compile_for(capability, shared_bytes):
    program = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    command = [sys.executable, "-P", program, str(capability), str(shared_bytes)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.fixture(scope="module")
def compiled():
    return compile_for(90, H100_SHARED_BYTES)


def test_every_kernel_compiles_and_fits(compiled):
    source = "".join(path.read_text() for path in Path(oarlock_kernels.__file__).parent.glob("cuda/*.py"))
    launched = set(re.findall(r"gpu\.launch\(\s*(\w+)", source))
    assert {kernel["name"] for kernel in compiled["first"]} == launched
    for kernel in compiled["first"]:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= H100_SHARED_BYTES, kernel


def test_every_kernel_waits_for_the_one_before_it(compiled):
    assert [kernel["name"] for kernel in compiled["first"] if not kernel["waits_its_turn"]] == []


def test_prefill_uses_hoppers_matrix_instructions(compiled):
    assert {"_attend_prompts", "_grouped_product"} <= {
        k["name"] for k in compiled["first"] if k["uses_wgmma"]
    }


def test_no_count_or_address_of_a_request_compiles_anything(compiled):
    assert compiled["later"] == []


@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (89, 99), (100, 227), (120, 99)])
@pytest.mark.slow
def test_kernels_fit_other_cards(capability, shared_kib):
    kernels = compile_for(capability, shared_kib * 1024)["first"]
    assert max(kernel["shared_bytes"] for kernel in kernels) <= shared_kib * 1024
