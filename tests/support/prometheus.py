"""A real Prometheus that scrapes what the chart's PodMonitors describe."""

import contextlib
import os
import re
import subprocess

import httpx
import yaml

from support.chart import of_kind, render

# In the throw-away cluster's own network namespace.
ADDRESS = "127.0.0.1:9090"


def scrape_config(monitor):
    """What the Prometheus operator makes of a PodMonitor."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = ",".join(f"{key}={value}" for key, value in monitor["spec"]["selector"]["matchLabels"].items())
    discovery = {
        "role": "pod",
        "kubeconfig_file": os.environ["KUBECONFIG"],
        "selectors": [{"role": "pod", "label": labels}],
    }
    if not monitor["spec"].get("namespaceSelector", {}).get("any"):
        discovery["namespaces"] = {"names": [monitor["metadata"]["namespace"]]}
    relabelings = [
        {
            "action": "keep",
            "sourceLabels": ["__meta_kubernetes_pod_container_port_name"],
            "regex": endpoint["port"],
        },
        {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
        *endpoint.get("relabelings", []),
    ]
    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
            for rule in relabelings
        ],
    }


@contextlib.contextmanager
def scraping(system, folder):
    """Yield a function from a PromQL expression to the numbers that it finds."""
    objects = render({"monitoring": {"podMonitor": {"enabled": True, "interval": "1s"}}}, system.namespace)
    config = folder / "prometheus.yaml"
    config.write_text(
        yaml.safe_dump({"scrape_configs": list(map(scrape_config, of_kind(objects, "PodMonitor")))})
    )
    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={ADDRESS}",
    ]

    def query(expression):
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
