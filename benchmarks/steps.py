"""Times single steps of the CPU kernels against the hardware's limit, and shows where each step's time goes.

python benchmarks/steps.py [MODEL]
"""

import argparse
import json
import statistics
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hardware
import torch

from oarlock.comm.collectives import Collectives
from oarlock.config.checkpoint import fetch
from oarlock.config.engine import EngineConfig
from oarlock.config.host import cpu_limit
from oarlock.models.load import load_model
from oarlock.models.spec import read_spec
from oarlock_kernels.cpu import NumbaKernels, preload
from oarlock_kernels.ops import Batch, Heads

SMOLLM2_135M = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
# (sequences, new tokens of each, earlier tokens of each)
STEPS = "1x1+128,8x1+128,32x1+128,1x1+2000,32x1+500,1x64+0,1x512+0,1x512+1500"
KERNELS = ("matmul", "attend", "rotate_and_cache", "rms_norm")
BLOCK_SIZE = 16


class FilledKernels(NumbaKernels):
    def new_cache(self, num_blocks: int, block_size: int, heads: Heads) -> torch.Tensor:
        """Untouched pages would all be one page of zeros, which costs nothing to read."""
        return super().new_cache(num_blocks, block_size, heads).fill_(0.01)


def make_batch(sequences: int, length: int, before: int) -> Batch:
    tables = torch.arange(sequences * -(-(before + length) // BLOCK_SIZE)).view(sequences, -1)
    positions = torch.arange(before, before + length)
    tensors = (
        positions.repeat(1, sequences),
        (tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE).flatten(),
        torch.arange(sequences + 1) * length,
        torch.full((sequences,), before + length),
        torch.arange(sequences),
        tables,
    )
    return Batch(*(tensor.int() for tensor in tensors), sequences * (length == 1), length)  # type: ignore[call-arg,arg-type]


def median_s(run: Callable[[], object], budget_s: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget_s:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def profile(kernels: NumbaKernels, replay: Any, repeats: int) -> Counter[str]:
    """Runs the recording's ops one at a time, which adds about a microsecond to each."""
    names = {preload().address(name): name for name in KERNELS}
    tape, ops = replay.__self__.tape, []
    while tape:
        ops.append(array("q", tape[: tape[0]]))
        tape = tape[tape[0] :]
    seconds: Any = Counter()
    for op in ops * repeats:
        start = time.perf_counter()
        kernels.launcher.run(op)
        seconds[names.get(op[1], "")] += (time.perf_counter() - start) / repeats
    return Counter(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="Its weights are made up. Default: SmolLM2-135M's shape.")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--threads", type=int, default=cpu_limit())
    parser.add_argument("--steps", default=STEPS, help="SEQUENCESxNEW+EARLIER tokens, with commas between.")
    parser.add_argument("--seconds", type=float, default=0.5, help="For each step.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    progress = torch.zeros(1, dtype=torch.int64)
    kernels = FilledKernels(torch.device("cpu"), getattr(torch, options.dtype), progress, options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(SMOLLM2_135M))
        config = EngineConfig(model=options.model or scratch, dtype=options.dtype, load_format="dummy")
        folder = Path(fetch(config).folder if options.model else scratch)
        model = load_model(read_spec(folder, config), folder, config, Collectives(kernels))
        costs = hardware.Costs.of(json.loads((folder / "config.json").read_text()), kernels.dtype.itemsize)
    machine = hardware.measure(options.dtype, options.threads)
    print(f"{machine}.\n\n| step | ms | limit | share | recording | {' | '.join(KERNELS)} |")
    print("|---" * (5 + len(KERNELS)) + "|")
    for name in options.steps.split(","):
        sequences, length, before = map(int, name.replace("+", "x").split("x"))
        model.allocate_cache(sequences * ((before + length) // BLOCK_SIZE + 1), BLOCK_SIZE, sequences)
        batch, ids = make_batch(sequences, length, before), torch.arange(sequences * length).int()

        def step(batch: Batch = batch, ids: torch.Tensor = ids, length: int = length) -> torch.Tensor:
            return model.logits(model.forward(model.embed(ids), batch)[length - 1 :: length])

        replay = kernels.record(step)
        seconds = median_s(replay, options.seconds)
        recording_s = median_s(partial(kernels.record, step), 0)
        parts = profile(kernels, replay, max(1, int(options.seconds / seconds / 2)))
        limit_s = costs.decode_s(machine, sequences, before)
        if length > 1:
            limit_s = sequences * costs.prefill_s(machine, length, before)
        cells = [
            f"{value * 1e3:.2f}" for value in (seconds, limit_s, recording_s, *(parts[k] for k in KERNELS))
        ]
        print("|", " | ".join([name, *cells[:2], f"{limit_s / seconds:.0%}", *cells[2:]]), "|", flush=True)


if __name__ == "__main__":
    main()
