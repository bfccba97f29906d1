"""Bounds on a connection that uvicorn lacks."""

import asyncio
import socket

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from oarlock.server.limits import HEAD_TIMEOUT_S, MAX_HEAD_BYTES, UNREAD_TIMEOUT_S


def drop_dead_clients(listener: socket.socket) -> None:
    """The kernel then closes connections whose client has vanished or reads nothing."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT_S * 1000)


class BoundedProtocol(HttpToolsProtocol):
    """Limits the size of a request's line and headers, and the time to send them. Declines upgrades."""

    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_head()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self.send_400_response("The request is not valid HTTP/1.1.")
                return
        if self._head_timer:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers pass the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        # Only a request ends the idle time: the rest of a body that was refused does not.
        self._unset_keepalive_if_required()
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()  # an earlier answer may have ended meanwhile
        self._end_head()
        if self.parser.get_method() == b"CONNECT":  # an upgrade whatever its headers
            raise ValueError("This is no proxy.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 in every request, and the parser drops the body of such an offer."""
        headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, headers)

    def _expect_head(self) -> None:
        if not self._head_timer:
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def _end_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes = None, 0
