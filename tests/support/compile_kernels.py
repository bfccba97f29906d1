"""Compiles every kernel for a GPU that need not be there, and prints what it compiled as JSON.

It is a program of its own because Triton cannot compile in a process that has its interpreter on.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from oarlock_kernels.cuda import TritonKernels
from oarlock_kernels.cuda.launch import Gpu
from oarlock_kernels.ops import Batch, Draws, Heads, Matrix, Rotary

HIDDEN, VOCABULARY = 4096, 128256
compiled = {}


def compile_only(gpu, kernel, grid, *args, **constants):
    binary = kernel.warmup(*args, grid=grid, **constants, CHAINED=gpu.chained, launch_pdl=gpu.chained)
    compiled[binary.hash] = {
        "name": binary.name,
        "shared_bytes": binary.metadata.shared,
        "cubin_bytes": len(binary.asm["cubin"]),
        "waits_its_turn": "griddepcontrol.wait" in binary.asm["ptx"],
        "uses_wgmma": "wgmma" in binary.asm["ptx"],
    }


def launch_all(kernels, tokens, decodes, offset):
    """A Llama-3.1-8B shape, and Mamba's and an MoE's. Request data starts `offset` values into its buffer."""

    def data(*shape, dtype=torch.int32):
        return torch.empty(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)

    def rows(width):
        return torch.empty(tokens, width, dtype=kernels.dtype)

    vector, x = torch.empty(1), rows(HIDDEN)
    weight = Matrix(torch.empty(1, HIDDEN, dtype=kernels.dtype), HIDDEN, HIDDEN)
    count = decodes + 1
    tables = data(257, 64 + offset)
    batch = Batch(
        data(1, tokens), data(tokens), data(count + 1), data(count), data(count), tables, decodes, 1
    )
    heads = Heads(32, 8, 128, 4, 0, 128**-0.5, rotary=Rotary(vector, torch.empty(1, dtype=torch.int32)))
    kernels.embed(data(tokens), weight, offset)
    kernels.add_rms_norm(x, x, vector, 1e-5)
    kernels.gated_linear(x, weight)
    kernels.attention(rows(6144), kernels.new_cache(1, 16, heads), heads, batch)
    kernels.experts(x, torch.empty(tokens, 8), weight, weight, 2, True)
    kernels.causal_conv(x, torch.empty(4, HIDDEN), vector, vector, batch)
    kernels.selective_scan(x, x, torch.empty(16, HIDDEN), rows(16), rows(16), vector, x, vector, batch)
    floats = data(count, dtype=torch.float32)
    logits = torch.empty(count, VOCABULARY + offset)[:, :VOCABULARY]
    kernels.keep_allowed(logits, data(count), data(count, VOCABULARY // 8, dtype=torch.uint8))
    kernels.sample(
        logits, Draws(floats, floats, data(count), floats, data(count, dtype=torch.int64), data(count))
    )
    kernels.mark()


def main(capability, shared_bytes):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    gpu = Gpu(132, shared_bytes, chained=capability >= 90)
    with patch.object(Gpu, "of", return_value=gpu), patch.object(Gpu, "launch", compile_only):
        kernels = TritonKernels(torch.device("cpu"), torch.bfloat16, torch.zeros(1, dtype=torch.int64))
        for tokens in (1, 2, 17, 33):
            launch_all(kernels, tokens, decodes=1, offset=0)
        first = dict(compiled)
        for tokens in (1, 3, 15, 16, 31, 32, 48, 255):
            launch_all(kernels, tokens, decodes=tokens // 3, offset=tokens % 4)
    later = [kernel for key, kernel in compiled.items() if key not in first]
    json.dump({"first": list(first.values()), "later": later}, sys.stdout)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
