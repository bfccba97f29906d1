"""What shapes the supervisor. Each field is a flag of `oarlock serve`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_WEEK_S = 7 * 24 * 3600
Timeout = Annotated[float, Meta(ge=1, le=_WEEK_S)]
Seconds = Annotated[float, Meta(ge=0, le=_WEEK_S)]


class RecoveryConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    restart_policy: Annotated[
        Literal["InPlace", "RecreateGroup"],
        Meta(description="After a failure, InPlace forks new ranks and RecreateGroup exits."),
    ] = "InPlace"
    frozen_timeout: Annotated[Timeout, Meta(description="Seconds that a rank may show no sign of life.")] = 3
    stalled_timeout: Annotated[
        Timeout, Meta(description="Seconds that a step may make no progress. Slow steps stretch it.")
    ] = 10
    unreachable_timeout: Annotated[Timeout, Meta(description="Seconds that a member may be silent.")] = 3
    startup_timeout: Annotated[
        Timeout, Meta(description="Seconds that a member's first start may make no progress.")
    ] = 600
    recovery_timeout: Annotated[
        Timeout, Meta(description="Seconds that requests wait, and /readyz stays 200, in a recovery.")
    ] = 120
    max_restarts: Annotated[
        int, Meta(ge=0, description="In-place restarts in a row, each within 30 s of the last recovery.")
    ] = 10
    shutdown_delay: Annotated[
        Seconds, Meta(description="Seconds that new requests are still accepted after SIGTERM.")
    ] = 0
    shutdown_timeout: Annotated[
        Seconds, Meta(description="Seconds that open requests may then take to finish.")
    ] = 600


class MemberConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    probe_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None,
        Meta(description="Serves /livez, /readyz and /status. Unset: --port + 1."),
    ] = None
    incarnation: Annotated[
        int, Meta(ge=0, lt=1 << 62, description="A member replaces those of its node rank with a lower one.")
    ] = 0
    termination_log: Annotated[str | None, Meta(description="A file for the cause of the exit.")] = None
    log_format: Annotated[Literal["text", "json"], Meta(description="json is one object a line.")] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="The least that is logged.")
    ] = "info"
