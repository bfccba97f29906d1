import subprocess
import sys
from pathlib import Path

from support.checkpoints import tiny_checkpoint

SERVING = Path(__file__).parents[2] / "benchmarks" / "serving.py"


def test_the_benchmark_starts_a_server_and_prints_its_table(tmp_path):
    serve = (
        f"tiny={Path(sys.executable).with_name('oarlock')} serve {{model}} --port {{port}} --num-threads 1"
    )
    options = ["--subject", serve, "--wide", "2", "--only", "^10-token|^not streamed"]
    command = [sys.executable, SERVING, "--model", tiny_checkpoint("llama", tmp_path), *options]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| ")][2:]
    works = ["| not streamed", "| 10-token prompt", "| start to first answer", "| memory, all processes"]
    assert [row[0] for row in rows] == works
    assert all(float(row[2].split()[0].replace(",", "")) > 0 for row in rows)
    assert "failed" not in printed
