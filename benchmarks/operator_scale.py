"""Times the operator on a real API server, with simulated pods, and prints a Markdown table.

tools/cluster up 1
tools/cluster run python benchmarks/operator_scale.py
tools/cluster down
"""

import argparse
import asyncio
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from simulated_pods import NODE, Engine, SimulatedNode, watch

from oarlock_operator.kube.client import Client
from oarlock_operator.spec.base import API_VERSION, KIND, Json

NAMESPACE = f"oarlock-scale-{os.getpid()}"
GROUP_SIZE = 2
REST_S = 20
_CRDS = Path(__file__).parents[1] / "crds"


class Fleet:
    def __init__(self, client: Client, groups_per_deployment: int) -> None:
        self.node = SimulatedNode(client, NAMESPACE, self._started)
        self.statuses: dict[str, Json] = {}
        self.pods_started = 0
        self._client, self._groups_per_deployment = client, groups_per_deployment
        self._news = asyncio.Event()

    def _started(self, _: Engine) -> None:
        self.pods_started += 1
        self._news.set()

    async def follow(self) -> None:
        async for _, deployment in watch(self._client, KIND, NAMESPACE):
            self.statuses[deployment["metadata"]["name"]] = deployment["status"]
            self._news.set()

    async def until(self, holds: Callable[[], bool]) -> None:
        async with asyncio.timeout(600):
            while not holds():
                self._news.clear()
                await self._news.wait()

    def total(self, field: str) -> int:
        return sum(status.get(field, 0) for status in self.statuses.values())

    def leaders(self) -> list[Engine]:
        current = {
            group["members"][0]["pod"] for status in self.statuses.values() for group in status["groups"]
        }
        return [engine for engine in self.node.engines.values() if engine.name in current]

    async def grow(self, groups: int) -> None:
        spec = {
            "model": {"name": "simulated/model"},
            "replicas": self._groups_per_deployment,
            "group": {"size": GROUP_SIZE},
            "recovery": {"avoidNodeSeconds": 0},
            "podTemplate": {"spec": {"nodeName": NODE}},
        }
        for number in range(len(self.statuses), groups // self._groups_per_deployment):
            metadata = {"name": f"model{number}", "namespace": NAMESPACE}
            await self._client.create(
                {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
            )
        await self.until(lambda: self.total("readyReplicas") == groups)

    async def fail(self, leaders: list[Engine]) -> tuple[float, float]:
        """Seconds until the first write is seen, and until all of their new pods exist."""
        groups, restarts, pods = self.total("readyReplicas"), self.total("restarts"), self.pods_started
        began = time.monotonic()
        for leader in leaders:
            leader.fail()
        await self.until(lambda: self.total("restarts") > restarts)
        first_write_s = time.monotonic() - began
        await self.until(lambda: self.pods_started >= pods + GROUP_SIZE * len(leaders))
        restarted_s = time.monotonic() - began
        await self.until(lambda: self.total("restarts") >= restarts + len(leaders))
        await self.until(lambda: self.total("readyReplicas") == groups)
        if self.total("restarts") != restarts + len(leaders):
            raise RuntimeError("A group restarted that had not failed.")
        return first_write_s, restarted_s


async def measure(fleet: Fleet, operator: psutil.Process, groups: int, samples: int) -> str:
    await fleet.grow(groups)
    await asyncio.sleep(5)  # Kubernetes' own controllers are still catching up.
    operator.cpu_percent()
    await asyncio.sleep(REST_S)
    cores, megabytes = operator.cpu_percent() / 100, operator.memory_info().rss / 1e6

    # The burst goes first, on groups that have not failed before and so have no backoff to wait out.
    unharmed = {
        (g["members"][0]["pod"]) for s in fleet.statuses.values() for g in s["groups"] if not g["restarts"]
    }
    chosen = random.Random(groups).sample(sorted(unharmed), min(len(unharmed), groups // 5 + samples))
    leaders = {engine.name: engine for engine in fleet.leaders()}
    burst, singles = chosen[: groups // 5], chosen[groups // 5 :]
    _, restarted_s = await fleet.fail([leaders[name] for name in burst])
    await asyncio.sleep(5)
    delays = sorted([(await fleet.fail([leaders[name]]))[0] for name in singles])
    median, p99 = (delays[math.ceil(share * len(delays)) - 1] for share in (0.5, 0.99))
    return (
        f"| {groups} | {1000 * median:.0f} ms | {1000 * p99:.0f} ms | {len(delays)} | {megabytes:.0f} MB "
        f"| {cores:.2f} | {len(burst)} in {restarted_s:.1f} s |"
    )


async def main(options: argparse.Namespace, kubeconfig: str) -> None:
    client = await Client.connect(kubeconfig, "test")
    fleet = Fleet(client, options.groups_per_deployment)
    flags = [f"--kubeconfig={kubeconfig}", "--context=test", f"--operator-namespace={NAMESPACE}"]
    flags += [f"--namespace={NAMESPACE}", "--engine-image=simulated", "--log-level=error"]
    operator = psutil.Popen([sys.executable, "-m", "oarlock_operator.cli", *flags])
    try:
        async with asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(fleet.node.run()), tasks.create_task(fleet.follow())]
            print(
                "| Groups | First write, median | p99 | Failures timed "
                "| Memory at rest | Cores at rest | Restarted at once |"
            )
            print("|---|---|---|---|---|---|---|")
            for groups in options.groups:
                print(await measure(fleet, operator, groups, options.samples), flush=True)
            for helper in helpers:
                helper.cancel()
    finally:
        operator.terminate()
        operator.wait()
        await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--groups", type=int, nargs="+", default=[50, 500], help="fleet sizes, rising")
    parser.add_argument("--groups-per-deployment", type=int, default=10)
    parser.add_argument("--samples", type=int, default=100, help="single failures to time at each size")
    arguments = parser.parse_args()
    if not os.environ.get("KUBECONFIG", "").startswith("/var/lib/testcluster/"):
        sys.exit("This fills a cluster with simulated pods. Run it through `tools/cluster run`.")
    kubectl = ["kubectl", "--context=test"]
    subprocess.run([*kubectl, "apply", f"--filename={_CRDS}"], check=True, stdout=sys.stderr)
    subprocess.run(
        [*kubectl, "wait", "--for=condition=Established", f"--filename={_CRDS}"],
        check=True,
        stdout=sys.stderr,
    )
    subprocess.run([*kubectl, "create", "namespace", NAMESPACE], check=True, stdout=sys.stderr)
    asyncio.run(main(arguments, os.environ["KUBECONFIG"]))
