import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from support.checkpoints import tiny_checkpoint
from support.servers import serve

CHECKOUT = Path(__file__).parents[2]


def test_the_wheel_serves_a_model_from_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", CHECKOUT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True)
    assert {"oarlock", "oarlock-operator"} == {script.name for script in (site / "bin").iterdir()}

    # Only what the wheel holds can be imported: a package's modules are all found where it was.
    env = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with serve(tiny_checkpoint("llama", tmp_path), env=env) as server:
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "A river is", "min_tokens": 16})
        assert reply.json()["usage"]["completion_tokens"] == 16
        assert psutil.Process(server.rank_pid(0)).environ()["PYTHONPATH"] == str(site)
    assert list(site.glob("oarlock_kernels/cpu/compiled/*")), "the installed copy did not compile its kernels"
