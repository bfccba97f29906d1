"""Fetches the checkpoint in a process of its own, so that the supervisor never imports the hub's client."""

import logging
import socket
import time

from msgspec import Struct

from oarlock.config.errors import StartError
from oarlock.group.children import ChildLaunch, begin_child, report
from oarlock.group.messages import Fault, Pin

logger = logging.getLogger("oarlock.fetch")

_RETRY_DELAYS_S = (1, 3, 9)


class Fetched(Struct, frozen=True, tag=True):
    folder: str
    tokenizer_folder: str
    fingerprint: str


def main() -> None:
    launch, channel = begin_child("fetch")
    report(channel, _fetch(launch, channel))


def _fetch(launch: ChildLaunch, channel: socket.socket) -> Fetched | Fault:
    pinned, delays_s = launch.pin, list(_RETRY_DELAYS_S)
    while True:
        try:
            from oarlock.config.checkpoint import fetch, pin

            pinned = pinned or Pin(pin(launch.engine))
            report(channel, pinned)  # the workers fetch beside the leader
            found = fetch(launch.engine, pinned.commit)
            return Fetched(str(found.folder), str(found.tokenizer_folder), found.fingerprint)
        except StartError as error:
            return Fault("Refused", str(error))
        except Exception as error:
            message = f"Could not fetch {launch.engine.model}: {' '.join(str(error).split()) or repr(error)}"
            if not delays_s:
                return Fault("Raised", message)
            logger.warning("%s Trying again in %d s.", message, delays_s[0])
            time.sleep(delays_s.pop(0))


if __name__ == "__main__":
    main()
