"""The `oarlock-operator` command."""

import argparse
import sys


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="oarlock-operator", description="Runs InferenceDeployments.")
    add = parser.add_argument
    add("--engine-image", required=True, metavar="IMAGE", help="image for specs that name none")
    add("--engine-pull-policy", choices=["Always", "IfNotPresent", "Never"], help="pull policy of that image")
    add(
        "--engine-pull-secret",
        action="append",
        default=[],
        metavar="NAME",
        help="pull secret in each deployment's namespace; repeatable",
    )
    add(
        "--engine-ca-configmap",
        metavar="NAME",
        help="ConfigMap in each deployment's namespace whose ca.crt engines trust",
    )
    add("--namespace", action="append", default=[], help="namespace to serve; repeatable (default: all)")
    add(
        "--operator-namespace",
        required=True,
        metavar="NAMESPACE",
        help="where the operator and its Lease are",
    )
    add("--lease-name", default="oarlock-operator", metavar="NAME", help="default: %(default)s")
    add("--port", type=int, default=8080, help="port of /livez, /readyz and /metrics (default: %(default)s)")
    add("--log-format", choices=["json", "text"], default="json", help="default: %(default)s")
    add(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="default: %(default)s",
    )
    add("--kubeconfig", metavar="PATH", help="run outside a cluster (default: the pod's service account)")
    add("--context", help="context of that kubeconfig")
    return parser


def main() -> None:
    options = parser().parse_args()
    try:
        from oarlock_operator.service import run
    except ModuleNotFoundError as error:
        sys.exit(f"oarlock-operator: {error}; install oarlock[operator].")
    run(options)


if __name__ == "__main__":
    main()
