"""All that a supervisor is started with."""

import os
import secrets
from importlib.metadata import version

import msgspec
from msgspec import Struct

from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.recovery import MemberConfig, RecoveryConfig
from oarlock.config.server import ServerConfig
from oarlock.supervisor.network import is_loopback

SECRET_VARIABLE = "OARLOCK_GROUP_SECRET"

_MAY_DIFFER = {
    *("model", "revision", "tokenizer", "download_dir"),  # the checkpoint's fingerprint stands for these
    *("node_rank", "master_addr", "master_port", "num_threads", "gpu_memory_utilization"),
}


class Settings(Struct, frozen=True, kw_only=True):
    engine: EngineConfig
    recovery: RecoveryConfig
    member: MemberConfig
    server: ServerConfig | None  # None under `LLM`, whose own process stands in for the API process
    group_secret: str
    instance: str
    link_fd: int | None = None  # under `LLM`

    @classmethod
    def create(
        cls, engine: EngineConfig, recovery: RecoveryConfig, member: MemberConfig, server: ServerConfig | None
    ) -> "Settings":
        secret = os.environ.get(SECRET_VARIABLE, "") if engine.nnodes > 1 else secrets.token_hex()
        if not secret and not is_loopback(engine.master_addr):
            raise StartError(f"Set {SECRET_VARIABLE} to the same long random text on every member.")
        return cls(
            engine=engine,
            recovery=recovery,
            member=member,
            server=server,
            # A file's last newline is no part of it.
            group_secret=os.fsencode(secret.strip()).hex(),
            instance=secrets.token_hex(8),
        )

    def secret_under(self, leader_instance: str) -> str:
        """A new leader counts epochs from 1 again, so its instance is part of what its ranks hold."""
        return f"{self.group_secret} {leader_instance}"

    def common(self) -> dict[str, str]:
        """What every member must have been started with."""
        flags = {
            f"--{name.replace('_', '-')}": msgspec.json.encode(value, order="sorted").decode()
            for name, value in msgspec.structs.asdict(self.engine).items()
            if name not in _MAY_DIFFER
        }
        return {"oarlock version": version("oarlock"), **flags}


def core_address(leader_instance: str, epoch: int) -> str:
    """An abstract socket leaves no file behind, however its process ends."""
    return f"ipc://@oarlock-{leader_instance}-{epoch}-core"
