"""Gets an image from a host or a folder that the server's owner has allowed."""

import asyncio
import contextlib
from pathlib import Path

import httpx

from oarlock.server.errors import BadRequest

MAX_BYTES = 32 << 20
MAX_REDIRECTS = 5
DEADLINE_S = 10.0


class Fetcher:
    def __init__(self, allowed_domains: list[str], allowed_folder: str | None) -> None:
        self._folder = Path(allowed_folder).resolve() if allowed_folder else None
        self._allowed = {domain.lower().strip("[]").removesuffix(".") for domain in allowed_domains}
        # Loading the certificates takes long enough to be felt by every stream, so it is done once.
        self._tls = httpx.create_ssl_context() if allowed_domains else False

    async def fetch(self, url: str, param: str) -> bytes:
        try:
            parsed = httpx.URL(url)
            if parsed.scheme == "file":
                return await asyncio.to_thread(self._read_file, Path(parsed.path), param)
            self._check(parsed, param)
            async with (
                asyncio.timeout(DEADLINE_S),
                httpx.AsyncClient(verify=self._tls, timeout=None) as client,
            ):
                return await self._follow(client, url, param)
        except TimeoutError:
            raise BadRequest(f"An image did not arrive within {DEADLINE_S:g} s.", param) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise BadRequest(f"An image could not be fetched: {error!r}", param) from None

    async def _follow(self, client: httpx.AsyncClient, url: str, param: str) -> bytes:
        request = client.build_request("GET", url, headers={"Accept-Encoding": "identity"})
        for _ in range(MAX_REDIRECTS + 1):
            async with contextlib.aclosing(await client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await _read(response, param)
                request = response.next_request
            self._check(request.url, param)
        raise BadRequest(f"An image's URL redirects more than {MAX_REDIRECTS} times.", param)

    def _read_file(self, path: Path, param: str) -> bytes:
        if self._folder is None:
            raise BadRequest("A file: URL needs a server started with --allowed-local-media-path.", param)
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # unreadable, a loop of links, a NUL
            path = path.resolve()
            if path.is_relative_to(self._folder) and path.is_file():
                _check_size(path.stat().st_size, param)
                return path.read_bytes()
        raise BadRequest("An image's URL names no readable file under --allowed-local-media-path.", param)

    def _check(self, url: httpx.URL, param: str) -> None:
        if url.scheme not in ("http", "https"):
            raise BadRequest("An image's URL must start with data:, http: or https:.", param)
        if url.host.removesuffix(".") not in self._allowed:
            raise BadRequest(
                f"The host {url.host!r} is not in --allowed-media-domains. Send the image as a data: URL.",
                param,
            )
        if not 0 <= (url.port or 0) <= 65535:
            raise BadRequest(f"An image's URL has the invalid port {url.port}.", param)


async def _read(response: httpx.Response, param: str) -> bytes:
    if response.status_code != 200:
        raise BadRequest(f"An image's URL answered with status {response.status_code}.", param)
    file = bytearray()
    async for chunk in response.aiter_raw():  # raw, so that nothing is decompressed here
        file += chunk
        _check_size(len(file), param)
    return bytes(file)


def _check_size(num_bytes: int, param: str) -> None:
    if num_bytes > MAX_BYTES:
        raise BadRequest(f"An image is over the limit of {MAX_BYTES >> 20} MiB.", param)
