"""What happens around every request: its key, its id, its body's bounds, its client leaving, the drain."""

import asyncio
import contextlib
import logging
import string
import time
import uuid
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oarlock.server import limits
from oarlock.server.errors import ApiError, BadRequest, TooLarge, Unavailable
from oarlock.server.frontend import Frontend
from oarlock.server.http.credentials import ApiKeys
from oarlock.server.http.reply import error_response, json_response

logger = logging.getLogger(__name__)

OPEN_PATHS = ("/health", "/ping", "/metrics")  # they need no key, and answer through the drain
ADMISSIONS_PER_TURN = 8  # of the event loop, so that a burst of requests pauses no stream
_PRINTABLE = string.punctuation + " "


class BodyRoom:
    """For what the journal does not count: requests until they are admitted, and the tokenizer's answers."""

    def __init__(self, num_bytes: int) -> None:
        self.num_free_bytes = num_bytes


class Exchange:
    """One request's part of the gate, which endpoints find in `scope["exchange"]`."""

    def __init__(self, request_id: bytes | None, room: BodyRoom) -> None:
        self._room = room
        self._num_held_bytes = 0
        self.arrived_at = time.monotonic()
        self.headers_id = request_id.decode(errors="replace") if request_id else None
        self.request_id = self.headers_id or uuid.uuid4().hex
        self.status = 499  # the client left before any answer
        self.body = bytearray()
        self.cleanup = contextlib.AsyncExitStack()  # unwound on every exit path

    def hold(self, num_bytes: int) -> None:
        """Takes room until `drop_body`. The last to get any may overdraw it, so whatever comes alone fits."""
        if self._num_held_bytes + num_bytes > limits.SMALL_BODY_BYTES and self._room.num_free_bytes <= 0:
            raise Unavailable("The server is full: too many large bodies are being read or written.")
        self._num_held_bytes += num_bytes
        self._room.num_free_bytes -= num_bytes

    def drop_body(self) -> None:
        self._room.num_free_bytes += self._num_held_bytes
        self._num_held_bytes, self.body = 0, bytearray()

    @property
    def printable_id(self) -> str:
        return quote(self.request_id[: limits.MAX_REQUEST_ID_CHARS], safe=_PRINTABLE).strip()


class Gate:
    def __init__(self, app: ASGIApp, frontend: Frontend) -> None:
        self._app = app
        self._frontend = frontend
        self._keys = ApiKeys(frontend.config)
        self._room = BodyRoom(limits.NUM_LARGEST_BODIES * frontend.config.max_body_bytes)
        self._open_paths = {
            root + path for root in ("", frontend.config.root_path.rstrip("/")) for path in OPEN_PATHS
        }
        self._num_open = 0
        self._turnstile = asyncio.Semaphore(ADMISSIONS_PER_TURN)
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        self.refuses = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].removesuffix("/") or "/"  # vLLM redirects, which not all clients follow
        headers = dict(scope["headers"])
        exchange = scope["exchange"] = Exchange(headers.get(b"x-request-id"), self._room)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.printable_id.encode())]
                if self._frontend.state.phase == "Draining":
                    message["headers"].append((b"connection", b"close"))
            elif not message.get("more_body") and len(message["body"]) > limits.SMALL_BODY_BYTES:
                # The next send waits for the client to read, and till then the request keeps its room.
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        if scope["path"] in self._open_paths:
            await self._app(scope, receive, send_with_headers)
            return
        self._num_open += 1
        self.is_idle.clear()
        try:
            if self._keys.admit(headers.get(b"authorization", b"")):
                await self._serve(scope, receive, send_with_headers, int(headers.get(b"content-length", 0)))
            else:
                refusal = json_response({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
                await refusal(scope, receive, send_with_headers)
        except ApiError as error:
            await error_response(error)(scope, receive, send_with_headers)
        finally:
            self._record(scope, exchange)
            self._num_open -= 1
            if not self._num_open:
                self.is_idle.set()

    async def _serve(self, scope: Scope, receive: Receive, send: Send, declared_bytes: int) -> None:
        exchange: Exchange = scope["exchange"]
        if self.refuses:
            raise Unavailable("The server is shutting down.")
        if self._num_open > self._frontend.config.max_num_queued_reqs + limits.MAX_UNQUEUED_REQUESTS:
            raise Unavailable("The server is full: too many requests are open.")
        if len(exchange.request_id) > limits.MAX_REQUEST_ID_CHARS:
            raise BadRequest(f"X-Request-Id may have {limits.MAX_REQUEST_ID_CHARS} characters at most.")
        async with exchange.cleanup:
            exchange.cleanup.callback(exchange.drop_body)
            if await self._read_body(exchange, receive, declared_bytes):
                async with self._turnstile:
                    await asyncio.sleep(0)
                await _until_client_leaves(self._app, scope, receive, send)

    async def _read_body(self, exchange: Exchange, receive: Receive, declared_bytes: int) -> bool:
        """False if the client has left."""
        max_bytes = self._frontend.config.max_body_bytes
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                while max(declared_bytes, len(exchange.body)) <= max_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return False
                    exchange.hold(len(message["body"]))
                    exchange.body += message["body"]
                    if not message["more_body"] and len(exchange.body) <= max_bytes:
                        return True
        except TimeoutError:
            raise BadRequest(f"The body did not arrive within {limits.BODY_TIMEOUT_S:g} s.") from None
        raise TooLarge(f"The body is larger than --max-body-bytes, which is {max_bytes}.")

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        """Only what the server chose becomes a label: a client could invent paths and methods without end."""
        route = scope.get("route")
        known = route is not None and scope["method"] in route.methods
        handler, method = (scope["route"].path, scope["method"]) if known else ("none", "none")
        if model := self._frontend.model:
            model.metrics.http_requests.add(1, handler, method, f"{exchange.status // 100}xx")
        if self._frontend.config.enable_log_requests:
            took_s = time.monotonic() - exchange.arrived_at
            logger.info(
                "%s %s %d in %.3f s, id %s", method, handler, exchange.status, took_s, exchange.printable_id
            )


async def _until_client_leaves(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Cancels the app when the client hangs up, in whatever it is waiting for."""
    serving = asyncio.ensure_future(app(scope, receive, send))
    leaving = asyncio.ensure_future(receive())  # the body is read, so only the end can come
    try:
        await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        serving.cancel()
        await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()
