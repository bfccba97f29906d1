"""Puts the operator's parts together, and runs them."""

import argparse
import asyncio
import contextlib
import logging
import re
import secrets
import signal
import socket
import sys

import kopf
from aiohttp import web
from kubernetes.aio.config import ConfigException
from prometheus_client.aiohttp import make_aiohttp_handler

from oarlock_operator import handlers
from oarlock_operator.kube.client import REQUEST_ERRORS, RESOURCES, Client
from oarlock_operator.kube.election import Election
from oarlock_operator.manifests.names import Settings
from oarlock_operator.reconcile.controller import Controller
from oarlock_operator.spec.base import KIND


async def _serve(controller: Controller, port: int) -> web.AppRunner:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application()
    metrics = make_aiohttp_handler(controller.metrics.registry)
    # A standby is ready too, or a rolling upgrade of the operator would never finish.
    app.add_routes([web.get("/livez", alive), web.get("/readyz", alive), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=port).start()
    return runner


async def _await_crd(client: Client, namespace: str | None) -> None:
    """kopf looks for the resource only once, and a chart installs the CRD alongside the operator."""
    while True:
        try:
            await client.request("GET", RESOURCES[KIND].path(namespace), limit="1")
            return
        except REQUEST_ERRORS as error:
            logging.getLogger(__name__).warning("Cannot list InferenceDeployments yet: %r", error)
            await asyncio.sleep(2)


async def _run(options: argparse.Namespace) -> None:
    settings = Settings(
        engine_image=options.engine_image,
        operator_namespace=options.operator_namespace,
        pull_policy=options.engine_pull_policy,
        pull_secrets=tuple(options.engine_pull_secret),
        ca_configmap=options.engine_ca_configmap,
    )
    client = await Client.connect(options.kubeconfig, options.context)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        election = Election(client, options.operator_namespace, options.lease_name, identity)
        controller = Controller(client, election, settings, options.namespace)
        stack.push_async_callback((await _serve(controller, options.port)).cleanup)
        await _await_crd(client, next(iter(options.namespace), None))
        await handlers.run(client, controller, options.namespace)


def _is_no_repeat(record: logging.LogRecord) -> bool:
    """kopf logs every retry of every watch. In an outage the first says it all."""
    return not re.match(r"Request attempt #(?!1 )\d+ failed; will retry", str(record.msg))


def run(options: argparse.Namespace) -> None:
    kopf.configure(log_format=kopf.LogFormat.JSON if options.log_format == "json" else kopf.LogFormat.FULL)
    logging.getLogger().setLevel(options.log_level.upper())
    # kopf logs each handled event at INFO.
    logging.getLogger("kopf").setLevel(max(logging.WARNING, logging.getLogger().level))
    for handler in logging.getLogger().handlers:
        handler.addFilter(_is_no_repeat)
    # PID 1 ignores a signal that has no handler, and kopf sets its own only later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        asyncio.run(_run(options))
    except ConfigException as error:
        hint = "" if options.kubeconfig else " Outside a cluster, pass --kubeconfig."
        sys.exit(f"oarlock-operator: no credentials: {error}{hint}")
