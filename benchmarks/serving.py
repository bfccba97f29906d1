"""Times OpenAI-compatible servers side by side, in one run.

    python benchmarks/serving.py --peer 'vLLM=vllm serve {model} --port {port}' --peer other=http://host:8000

A server is NAME=URL or NAME=COMMAND. In a command, {port}, {model}, {dtype} and {context} are filled in.
All servers stay up and take turns at each workload, so that a slow minute of the machine slows them all.
"""

import argparse
import contextlib
import json
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import aiohttp
import hardware
import psutil
import uvloop
from contenders import Contender
from report import Row, plot, table
from tokenizers import Tokenizer
from workloads import QUICK, RATE, WIDE, Client, Refused, Workload

from oarlock.config.checkpoint import fetch
from oarlock.config.engine import EngineConfig

OARLOCK = (
    f"oarlock={shlex.quote(str(Path(sys.executable).with_name('oarlock')))} serve {{model}} --port {{port}} "
    f"--dtype {{dtype}} --max-model-len {{context}} --kv-cache-memory-bytes {1 << 30}"
)
BUSY_CORES = 0.15


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--subject", type=Contender, default=OARLOCK, help="Default: %(default)s")
    parser.add_argument("--peer", type=Contender, action="append", default=[], help="May be repeated.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--wide", type=int, default=0, metavar="RUNS", help="Adds the wide sweep.")
    parser.add_argument("--only", default="", help="A regular expression for the workloads' names.")
    parser.add_argument("--runs", type=int, default=3, help="Of each main workload.")
    parser.add_argument("--starts", type=int, default=1, help="The last is timed; more warm the caches.")
    parser.add_argument("--plot", type=Path, help="Where to draw the plot, as .svg or .png.")
    return parser.parse_args()


def one_token_words(folder: Path) -> list[str]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(min(8000, tokenizer.get_vocab_size()))])
    return [f" {text.strip()}" for text in texts if re.fullmatch(r" [a-z]{3,}", text)] or [
        " the",
        " of",
        " and",
    ]


def machine_cpu_s() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def settle() -> None:
    """Gives the last server's threads a moment to stop spinning."""
    for _ in range(10):
        before = machine_cpu_s()
        time.sleep(0.2)
        if machine_cpu_s() - before < 0.2 * BUSY_CORES:
            return


async def measure(
    server: Contender, work: Workload, words: list[str], seed: int, limit_s: float
) -> dict[str, float]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        return await Client(session, server.url, server.model, words).run(work, seed, limit_s)


def compare(
    servers: list[Contender],
    work: Workload,
    words: list[str],
    runs: int,
    costs: hardware.Costs,
    machine: hardware.Hardware,
) -> tuple[list[Row], list[str]]:
    limits, notes = work.limits(costs, machine), []
    rows = [Row(work.name, unit, unit == RATE, limits.get(unit)) for unit in work.measures]
    for _ in range(runs):
        seed = time.time_ns()  # a server at a URL may remember an earlier run's prompts
        for server in servers:
            settle()
            start, others_s = time.monotonic(), machine_cpu_s() - server.cpu_s() - time.process_time()
            try:
                values = uvloop.run(measure(server, work, words, seed, work.limit_s(costs, machine)))
            except (Refused, aiohttp.ClientError) as error:
                notes.append(f"{server.name} failed at {work.name}: {error}")
                continue
            others_s = machine_cpu_s() - server.cpu_s() - time.process_time() - others_s
            if server.is_command and others_s > 0.05 + BUSY_CORES * (time.monotonic() - start):
                notes.append(f"Other processes used the cores while {server.name} ran {work.name}.")
            for row in rows:
                row.runs.setdefault(server.name, []).append(values[row.unit])
                print(f"{work.name}, {server.name}: {values[row.unit]:.1f} {row.unit}", file=sys.stderr)
    return rows, notes


def main() -> None:
    options = parse()
    servers: list[Contender] = [options.subject, *options.peer]
    works = [work for work in QUICK + WIDE * bool(options.wide) if re.search(options.only, work.name)]
    if not works:
        sys.exit(f"No workload's name matches {options.only!r}.")
    folder = Path(fetch(EngineConfig(model=options.model, load_format="dummy")).folder)
    config = json.loads((folder / "config.json").read_text())
    costs = hardware.Costs.of(config, 4 if options.dtype == "float32" else 2)
    machine, words = hardware.measure(options.dtype), one_token_words(folder)
    context = 8192 if any(work.prompt > 2000 for work in works) else 2304
    fields: dict[str, object] = {
        "model": shlex.quote(options.model),
        "dtype": options.dtype,
        "context": context,
    }
    start, memory = Row("start to first answer", "s"), Row("memory, all processes", "MB")
    rows, notes = [], []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
            for _ in range(options.starts):
                server.stop()
                settle()
                seconds = server.start(fields)
            if server.is_command:
                start.runs[server.name] = [seconds]
            uvloop.run(measure(server, Workload("warm-up", 4, 32, 8), words, 0, 0))
        for work in works:
            runs = options.runs if work in QUICK else options.wide
            new_rows, new_notes = compare(servers, work, words, runs, costs, machine)
            rows, notes = rows + new_rows, notes + new_notes
        memory.runs = {server.name: [server.memory_bytes() / 1e6] for server in servers if server.is_command}

    names, rows = [server.name for server in servers], [*rows, start, memory]
    caption = f"{options.model} in {options.dtype} on {machine}."
    print(f"{caption} Medians, ± half the range of the runs.\n\n{table(rows, names)}\n")
    print(*dict.fromkeys(notes), sep="\n")
    if options.plot:
        swept = {work.name for work in WIDE}
        plot([row for row in rows if row.work not in swept], names, caption, options.plot)


if __name__ == "__main__":
    main()
