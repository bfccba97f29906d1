"""Moves groups off cordoned nodes: surge, then drain. With no room, drain one at a time."""

from oarlock_operator.plan.draft import Draft
from oarlock_operator.plan.rollout import budgets
from oarlock_operator.spec.status import GroupStatus

FORCED = "MovedWithoutRoom"


def move_off_cordoned_nodes(draft: Draft) -> None:
    active = {group.index: group for group in draft.active_groups()}
    for new in active.values():
        if new.replaces is not None:
            _advance(draft, new, active.get(new.replaces))

    moving = {group.replaces for group in draft.status.groups if group.replaces is not None}
    # After a forced drain the next group waits its turn, which may well find the room it left.
    slots = 0 if _forced_drain_runs(draft) else max(budgets(draft.spec)[0], 1) - len(moving)
    for group in draft.active_groups():
        if group.index in moving:
            continue
        group.moving_since = None
        # Pods that do not serve may simply be evicted.
        serves = group.phase in ("Ready", "Recovering") and group.replaces is None
        revision = group.revision if group.revision in draft.revisions else draft.status.update_revision
        if slots > 0 and serves and revision and (nodes := draft.cordoned_nodes(group)):
            slots -= 1
            group.moving_since = draft.now
            new = draft.add_group(revision)
            new.replaces = group.index
            draft.event(
                "Moving", f"Starting group {new.index} to move group {group.index} off {', '.join(nodes)}."
            )


def _forced_drain_runs(draft: Draft) -> bool:
    return any(group.phase == "Draining" and group.reason == FORCED for group in draft.status.groups)


def _advance(draft: Draft, new: GroupStatus, old: GroupStatus | None) -> None:
    nodes = ", ".join(draft.cordoned_nodes(old)) if old else ""
    bound_s = draft.spec.rollout.node_drain_seconds
    if old is None or not nodes:
        new.replaces = None  # Now one of two equals, of which scaling keeps the healthier.
    elif new.phase == "Ready":
        new.replaces = None
        draft.drain(old, "Moved", f"Group {new.index} has taken over, as {nodes} is cordoned.")
    elif (
        new.phase != "Starting"
        and new.reason != "Creating"
        and draft.age_s(old.moving_since) >= bound_s
        and not _forced_drain_runs(draft)
    ):
        new.replaces = None
        why = (
            f"Its replacement could not start within rollout.nodeDrainSeconds ({bound_s}), "
            f"so it gives up {nodes} and is unavailable until there is room."
        )
        draft.drain(old, FORCED, why, warning=True)
