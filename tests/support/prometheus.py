"""A real Prometheus that scrapes what the chart's PodMonitors describe."""

import contextlib
import re
import subprocess

import httpx
import yaml

from support.chart import of_kind, render

# In the throw-away cluster's own network namespace.
ADDRESS = "127.0.0.1:9090"


def targets(cluster, monitor, port_name):
    """What Kubernetes discovery would find. Debian builds Prometheus without it."""
    selector = ",".join(f"{key}={value}" for key, value in monitor["spec"]["selector"]["matchLabels"].items())
    everywhere = monitor["spec"].get("namespaceSelector", {}).get("any")
    scope = "--all-namespaces" if everywhere else f"--namespace={monitor['metadata']['namespace']}"
    for pod in cluster.get("pods", scope, f"--selector={selector}", "--field-selector=status.phase=Running"):
        (port,) = (
            p["containerPort"] for p in pod["spec"]["containers"][0]["ports"] if p["name"] == port_name
        )
        labels = {
            f"__meta_kubernetes_pod_{kind}_{re.sub('[^A-Za-z0-9]', '_', key)}": value
            for kind in ("label", "annotation")
            for key, value in pod["metadata"].get(f"{kind}s", {}).items()
        }
        labels["namespace"] = pod["metadata"]["namespace"]
        yield {"targets": [f"{pod['status']['podIP']}:{port}"], "labels": labels}


def scrape_config(cluster, monitor):
    """What the Prometheus operator makes of a PodMonitor."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": list(targets(cluster, monitor, endpoint["port"])),
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
            for rule in endpoint.get("relabelings", [])
        ],
    }


@contextlib.contextmanager
def scraping(system, folder):
    """Yield a function from a PromQL expression to the numbers that it finds."""
    objects = render({"monitoring": {"podMonitor": {"enabled": True, "interval": "1s"}}}, system.namespace)
    config = folder / "prometheus.yaml"
    jobs = [scrape_config(system, monitor) for monitor in of_kind(objects, "PodMonitor")]
    config.write_text(yaml.safe_dump({"scrape_configs": jobs}))
    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={ADDRESS}",
    ]

    def query(expression):
        assert process.poll() is None, "Prometheus has exited"
        try:
            reply = httpx.get(f"http://{ADDRESS}/api/v1/query", params={"query": expression}, trust_env=False)
        except httpx.ConnectError:
            return []
        if reply.status_code == 503:  # Still starting.
            return []
        assert reply.status_code == 200, reply.text
        return [
            float(found["value"][1]) for found in reply.json()["data"]["result"] if found["value"][1] != "NaN"
        ]

    with subprocess.Popen(["prometheus", "--log.level=warn", *options]) as process:
        try:
            yield query
        finally:
            process.terminate()
