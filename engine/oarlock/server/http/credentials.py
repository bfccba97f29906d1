"""API keys and the TLS certificate. Both follow their files, so a rotated Secret needs no restart."""

import hashlib
import hmac
import logging
import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from oarlock.config.errors import StartError
from oarlock.config.server import ServerConfig

logger = logging.getLogger(__name__)

Value = TypeVar("Value")


class Reloading(Generic[Value]):
    """A value made from files. While they are unusable, as midway through a rotation, the last holds."""

    def __init__(self, load: Callable[[], Value], paths: list[str]) -> None:
        self._load = load
        self._paths = paths
        self._versions = self._read_versions()
        try:
            self._value = load()
        except (OSError, ValueError) as error:
            raise StartError(f"{' with '.join(paths)} cannot be used: {error}.") from None

    def get(self) -> Value:
        if (versions := self._read_versions()) != self._versions:
            self._versions = versions
            try:
                self._value = self._load()
                logger.info("Reloaded %s", ", ".join(self._paths))
            except (OSError, ValueError) as error:
                logger.warning("Keeping the last good %s: %s", ", ".join(self._paths), error)
        return self._value

    def _read_versions(self) -> list[tuple[int, int, int]] | None:
        try:
            return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(os.stat, self._paths)]
        except OSError:
            return None


class ApiKeys:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._digests = Reloading(self._load, [config.api_key_file] if config.api_key_file else [])
        self._required = bool(config.api_key or config.api_key_file)
        if self._required and not self._digests.get():
            raise StartError(f"--api-key-file {config.api_key_file} holds no key.")

    def admit(self, authorization: bytes) -> bool:
        if not self._required:
            return True
        scheme, _, key = authorization.partition(b" ")
        digest = _digest(key)  # of one length, so not even a key's length shows in the time taken
        matches = [hmac.compare_digest(digest, known) for known in self._digests.get()]
        return scheme.lower() == b"bearer" and any(matches)

    def _load(self) -> list[bytes]:
        keys, path = self._config.api_key, self._config.api_key_file
        if path:
            keys = keys + Path(path).read_text(encoding="utf-8-sig").splitlines()
        return [_digest(key.encode()) for key in keys if key.strip()]


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if not (certificate := config.ssl_certfile):
        return None

    def load() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, config.ssl_keyfile, password="")  # never asks the terminal
        context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            context.set_ciphers(config.ssl_ciphers)
        return context

    contexts = Reloading(
        load, [path for path in (certificate, config.ssl_keyfile, config.ssl_ca_certs) if path]
    )
    listening = contexts.get()
    # OpenSSL calls this in every handshake, whether or not the client names a server.
    listening.sni_callback = lambda connection, *_: setattr(connection, "context", contexts.get())
    return listening


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()
