"""Decides which groups should exist: scaling and rollouts are one piece of arithmetic."""

import math
from collections.abc import Callable

from oarlock_operator.plan.draft import Draft
from oarlock_operator.spec.resource import Spec
from oarlock_operator.spec.status import GroupStatus

_HEALTH_ORDER = ("Ready", "Recovering", "Starting", "Pending", "Backoff", "Stalled")


def budgets(spec: Spec) -> tuple[int, int]:
    """maxSurge and maxUnavailable in groups, rounded as for a Deployment."""

    def resolve(amount: int | str, rounding: Callable[[float], int]) -> int:
        return amount if isinstance(amount, int) else rounding(int(amount[:-1]) * spec.replicas / 100)

    surge = resolve(spec.rollout.max_surge, math.ceil)
    unavailable = resolve(spec.rollout.max_unavailable, math.floor)
    return surge, unavailable if surge else max(unavailable, 1)


def wanted_groups(draft: Draft) -> dict[str, int]:
    """How many groups each revision should have."""
    current, update = draft.status.current_revision, draft.status.update_revision
    assert update
    if current is None or current == update or current not in draft.revisions:
        return {update: draft.spec.replicas}
    held = min(draft.spec.rollout.partition, draft.spec.replicas)
    return {current: held, update: draft.spec.replicas - held}


def converge(draft: Draft) -> None:
    status, replicas = draft.status, draft.spec.replicas
    surge, unavailable = budgets(draft.spec)
    wanted = wanted_groups(draft)
    # A group that is to take over from one on a cordoned node counts only once it has.
    groups = [group for group in draft.active_groups() if group.replaces is None]
    groups.sort(key=lambda g: (_HEALTH_ORDER.index(g.phase), bool(draft.cordoned_nodes(g)), g.index))

    lacking, kept, surplus = dict(wanted), [], []
    for group in groups:
        if lacking.get(group.revision, 0) > 0:
            lacking[group.revision] -= 1
            kept.append(group)
        else:
            surplus.append(group)

    floor = replicas - unavailable
    ready = sum(group.phase == "Ready" for group in groups)
    # A failing old group still restarts at its own revision until a ready new one stands in.
    dependable = len(surplus) + sum(group.phase == "Ready" for group in kept)
    for group in reversed(surplus):
        is_ready = group.phase == "Ready"
        excess = not any(lacking.values()) and all(other.revision == group.revision for other in kept)
        hopeless = not group.has_served or group.phase == "Stalled"
        if (ready > floor) if is_ready else (excess or hopeless or dependable > floor):
            ready -= is_ready
            dependable -= 1
            if excess:
                draft.drain(group, "ScaledDown", f"There are more groups than replicas ({replicas}).")
            else:
                draft.drain(group, "Outdated", f"Its revision {group.revision} is being replaced.")

    # An outdated group holds its nodes until it has drained, so it uses up the surge until then.
    counted = [
        g for g in status.groups if g.replaces is None and (g.phase != "Draining" or g.reason == "Outdated")
    ]
    room = replicas + surge - len(counted)
    for revision in [name for name, count in lacking.items() for _ in range(count)][: max(room, 0)]:
        draft.add_group(revision)

    if _serves_alone(draft.active_groups(), status.update_revision):
        status.current_revision = status.update_revision


def _serves_alone(groups: list[GroupStatus], revision: str | None) -> bool:
    return all(group.revision == revision for group in groups) and any(g.has_served for g in groups)
