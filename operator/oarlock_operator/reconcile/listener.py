"""Follows the status streams of one deployment's pods."""

import asyncio
import errno
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import aiohttp
from aiohttp.http_exceptions import LineTooLong
from pydantic import ValidationError
from yarl import URL

from oarlock_operator.manifests.names import PROBE_PORT
from oarlock_operator.plan.observed import Contact, Pod, Report

logger = logging.getLogger(__name__)

# Supervisors write at least once a second.
_READ_S = 2.5
_CONNECT_S = 1
_RETRY_S = 0.5


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_READ_S),
        read_bufsize=2**19,  # Bounds a line.
    )


def _news(report: Report | None) -> object:
    """The part of a report whose change is worth a pass. Steps and ages change all the time."""
    return report and (report.phase, report.epoch, report.message, report.missing, report.failures)


class Line:
    """The stream of one pod, reopened for as long as it is wanted."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, wake: Callable[[], None]) -> None:
        self.contact = Contact()
        self._session, self._url, self._wake = session, url, wake
        self._ticked_at = self._heard_at = time.monotonic()
        self._heartbeat_age_s = 0.0
        self.task = asyncio.create_task(self._follow())

    def heartbeat_age_s(self) -> float:
        return self._heartbeat_age_s + time.monotonic() - self._heard_at

    def _tick(self) -> float:
        """Time since the last tick, capped so that a pause of the operator counts for little."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        return min(self._ticked_at - before, _READ_S)

    async def _follow(self) -> None:
        while True:
            node_answers = True
            try:
                async with self._session.get(
                    self._url, allow_redirects=False, raise_for_status=True
                ) as response:
                    async for line in response.content:
                        self._hear(line)
            except aiohttp.ConnectionTimeoutError:
                node_answers = False
            except aiohttp.ClientConnectorError as error:
                node_answers = error.errno == errno.ECONNREFUSED
            except (aiohttp.ClientError, LineTooLong) as error:
                logger.debug("The stream of %s broke: %r", self._url.host, error)
            was_silent_s = self.contact.silent_s
            self.contact = Contact(silent_s=was_silent_s + self._tick(), node_answers=node_answers)
            if not was_silent_s:
                self._wake()
            await asyncio.sleep(_RETRY_S)

    def _hear(self, line: bytes) -> None:
        elapsed_s, before = self._tick(), self.contact
        try:
            report = Report.model_validate_json(line)
        except ValidationError as error:  # It lives, but the kubelet's probes must speak for it.
            logger.debug("Cannot read the status of %s: %s", self._url.host, error)
            self.contact = Contact()
            return
        if before.report and (before.report.phase, before.report.epoch) == (report.phase, report.epoch):
            self.contact = replace(before, report=report, phase_s=before.phase_s + elapsed_s)
        else:
            self.contact = Contact(report)
        self._heard_at = self._ticked_at
        self._heartbeat_age_s = max((rank.heartbeat_age or 0 for rank in report.ranks), default=0)
        if _news(report) != _news(before.report):
            self._wake()


class Listener:
    def __init__(
        self, session: aiohttp.ClientSession, wake: Callable[[], None], port: int = PROBE_PORT
    ) -> None:
        self.lines: dict[str, Line] = {}
        self._session, self._wake, self._port = session, wake, port

    def contacts(self) -> dict[str, Contact]:
        return {name: line.contact for name, line in self.lines.items()}

    def listen_to(self, pods: Iterable[Pod]) -> None:
        addresses = {pod.name: pod.ip for pod in pods if pod.ip}
        for name in self.lines.keys() - addresses.keys():
            self.lines.pop(name).task.cancel()
        for name in addresses.keys() - self.lines.keys():
            url = URL.build(
                scheme="http", host=addresses[name], port=self._port, path="/status", query="watch=1"
            )
            self.lines[name] = Line(self._session, url, self._wake)
