"""Sums the groups up, for kubectl, for kstatus and for the person on call."""

from collections import Counter

from oarlock_operator.plan.advice import with_advice
from oarlock_operator.plan.draft import Draft, clip
from oarlock_operator.plan.history import open_failure
from oarlock_operator.plan.observed import Cause
from oarlock_operator.plan.rollout import wanted_groups
from oarlock_operator.spec.status import Condition, GroupStatus

# Reasons that waiting will not cure.
_NEEDS_A_PERSON = {"ImageMissing", "ClaimMissing", "SecretMissing", "ContainerError"}
_NO_ROOM = {"Unschedulable", "HalfPlaced"}
# Recreations in a row, with no recovery, after which a group counts as stalled.
_CRASH_LOOP_LEVEL = 4


def summarize(draft: Draft, invalid: Cause | None) -> None:
    status, replicas = draft.status, draft.spec.replicas
    groups = draft.active_groups()
    unready = [group for group in groups if group.phase != "Ready"]
    status.observed_generation = draft.observed.generation
    status.selector = ",".join(f"{k}={v}" for k, v in draft.owner.serving_labels().items())
    status.replicas, status.ready_replicas = len(groups), len(groups) - len(unready)
    status.updated_replicas = sum(group.revision == status.update_revision for group in groups)
    if status.failures:
        last = status.failures[-1]
        status.last_failure = f"{last.reason} in {last.pod or f'group {last.group}'}"

    refusals = [Cause(r.reason, with_advice(r.reason, r.message)) for r in draft.observed.refusals]
    stalled = next(filter(None, [invalid, *refusals, *map(_stall, unready)]), None)
    waiting = _waiting(draft, unready)
    serving = f"{status.ready_replicas} of {replicas} groups are ready."
    short = status.ready_replicas < replicas
    # A first start or a scale-up is no degradation: something must have served, or be stuck.
    degraded = short and (stalled or any(g.has_served or g.reason in _NO_ROOM for g in unready))

    problem = stalled or waiting
    told = problem and Cause(problem.reason, f"{serving} {problem.message}")
    fine = Cause("Serving" if replicas else "ScaledToZero", serving)
    previous = {condition.type: condition for condition in status.conditions}
    status.conditions = [
        _condition(draft, previous.get(kind), kind, holds, cause)
        for kind, holds, cause in (
            ("Ready", not problem, told or fine),
            ("Reconciling", bool(waiting and not stalled), told or fine),
            ("Degraded", bool(degraded), told if told and degraded else Cause("AsExpected", serving)),
            ("Stalled", bool(stalled), stalled or Cause("AsExpected", "Nothing needs a person.")),
        )
    ]
    was = previous.get("Ready")
    is_news = problem and (not was or was.reason != problem.reason)
    if problem and is_news and (stalled or problem.reason.startswith(("NoRoom", "Unschedulable"))):
        draft.event(problem.reason, problem.message, warning=True)


def _condition(draft: Draft, was: Condition | None, kind: str, holds: bool, cause: Cause) -> Condition:
    unchanged = was and (was.status == "True") == holds
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=cause.reason,
        message=clip(cause.message, 2000),
        last_transition_time=was.last_transition_time
        if was and unchanged
        else draft.now.replace(microsecond=0),
        observed_generation=draft.observed.generation,
    )


def _about(group: GroupStatus, reason: str, message: str | None) -> Cause:
    return Cause(reason, with_advice(reason, f"Group {group.index}: {message}"))


def _stall(group: GroupStatus) -> Cause | None:
    if group.reason and (group.phase == "Stalled" or group.reason in _NEEDS_A_PERSON):
        return _about(group, group.reason, group.message)
    # It stays stalled through its retries, until one succeeds.
    failure = open_failure(group)
    if failure and (failure.reason == "StartRefused" or group.backoff_level >= _CRASH_LOOP_LEVEL):
        return _about(group, failure.reason, failure.message)
    return None


def _waiting(draft: Draft, unready: list[GroupStatus]) -> Cause | None:
    """What keeps the deployment from being as its spec says."""
    status = draft.status
    for group in unready:
        if group.reason in _NO_ROOM:
            surging = status.replicas > draft.spec.replicas
            reason = (
                "NoRoomToMove" if group.replaces is not None else "NoRoomToSurge" if surging else group.reason
            )
            return _about(group, reason, group.message)
    if unready:
        group = min(unready, key=lambda g: not g.has_served)
        return _about(group, group.reason or group.phase, group.message)
    if status.update_revision and Counter(g.revision for g in draft.active_groups()) != Counter(
        wanted_groups(draft)
    ):
        return Cause("RollingOut", "The next group waits for a draining one to finish its answers.")
    return None
