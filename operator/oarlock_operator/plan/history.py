"""Keeps the evidence: each failure once, how it ended, and the nodes that it counts against."""

from collections.abc import Mapping
from typing import Literal

from oarlock_operator.plan.advice import with_advice
from oarlock_operator.plan.draft import Draft, clip
from oarlock_operator.plan.observed import RankFailure
from oarlock_operator.plan.verdicts import Fault, final_words
from oarlock_operator.spec.status import AvoidedNode, Failure, GroupStatus, Remedy

MAX_FAILURES = 20
MAX_AVOIDED_NODES = 32
FAILURES_TO_AVOID_NODE = 3
_MAX_TRACEBACK = 2000
_REMEDIES = {
    "RestartInPlace": "Restarting group {} in place",
    "ReplacePod": "Replacing the pod in group {}",
    "RecreateGroup": "Recreating group {}",
}


def open_failure(group: GroupStatus) -> Failure | None:
    """The group's last failure, unless it has recovered since."""
    last = group.last_failure
    return last if last and last.recovery_seconds is None else None


def record_reported(draft: Draft, group: GroupStatus, remedy: Remedy) -> None:
    """Takes over what the engine has reported since the last pass, even while nobody listened.

    `remedy` is for the last failure, if it is still open. The engine has dealt with the others.
    """
    failures = _reported(draft, group)
    for reported in failures:
        if group.reported_until is not None and reported.time <= group.reported_until:
            continue
        group.reported_until = reported.time
        member = reported.node_rank if reported.node_rank in range(len(group.members)) else None
        if not _echoes_lost_pod(draft, group, reported, member):
            is_open = reported is failures[-1] and reported.recovered_in is None
            applied = remedy if is_open else "RestartInPlace"
            failure = _failure(draft, group, member, reported.reason, reported.message, applied)
            failure.rank, failure.device = reported.rank, reported.device and clip(reported.device, 64)
            failure.traceback = (reported.traceback or "")[-_MAX_TRACEBACK:] or None
            _add(draft, group, failure)
            if reported.recovered_in is not None:
                _close(draft, group, reported.recovered_in)


def record_fault(draft: Draft, group: GroupStatus, fault: Fault, remedy: Remedy) -> None:
    """Records a verdict, as the sequel of the open failure if it is about the same pod."""
    failure = _failure(draft, group, fault.member, fault.reason, fault.message, remedy)
    known = open_failure(group)
    if known and (fault.reported or known.pod == failure.pod):
        changes = (
            {"remedy": remedy}
            if fault.reported
            else failure.model_dump(include={"reason", "message", "remedy"})
        )
        if any(getattr(known, field) != value for field, value in changes.items()):
            _amend(draft, group, changes)
            _announce(draft, known)
        failure = known
    else:
        _add(draft, group, failure)
    # A group that gave up on an unreachable member had no time to learn why.
    if failure.node and failure.reason in ("NodeLost", "Unreachable"):
        _avoid(draft, failure.node, "NodeLost")


def record_recovery(draft: Draft, group: GroupStatus) -> None:
    if failure := open_failure(group):
        report = draft.report(group)
        measured = report.failures[-1].recovered_in if report and report.failures else None
        in_place = failure.remedy == "RestartInPlace"
        _close(draft, group, measured if in_place and measured is not None else draft.age_s(failure.time))


def forget_expired_avoidance(draft: Draft) -> None:
    draft.status.avoided_nodes = [node for node in draft.status.avoided_nodes if node.until > draft.now]


def _reported(draft: Draft, group: GroupStatus) -> list[RankFailure]:
    if report := draft.report(group):
        return report.failures
    last = final_words(draft.pods(group)[0])
    return [last] if last else []


def _echoes_lost_pod(draft: Draft, group: GroupStatus, reported: RankFailure, member: int | None) -> bool:
    """Whether the engine only tells of a pod that the operator has already replaced."""
    replaced = [
        past for past in draft.status.failures if past.remedy == "ReplacePod" and past.group == group.index
    ]
    if not replaced or not member:
        return False
    successor_awaited = group.members[0].stage == "Served" and group.members[member].stage != "Served"
    return successor_awaited or any(past.pod == reported.host for past in replaced)


def _failure(
    draft: Draft, group: GroupStatus, member: int | None, reason: str, message: str, remedy: Remedy
) -> Failure:
    failure = Failure(
        time=draft.now, group=group.index, reason=clip(reason, 64), message=clip(message), remedy=remedy
    )
    if member is not None:
        failure.pod, failure.node = group.members[member].pod, group.members[member].node
        if revision := draft.revisions.get(group.revision):
            failure.rank = member * revision.ranks_per_pod
    return failure


def _add(draft: Draft, group: GroupStatus, failure: Failure) -> None:
    status = draft.status
    group.restarts += 1
    status.restarts += 1
    group.last_failure = failure.model_copy(update={"traceback": None})
    status.failures = [*status.failures, failure][-MAX_FAILURES:]
    draft.plan.failed.append(failure)
    _announce(draft, failure)
    # Deletions and refused starts are no fault of the node's.
    against_node = [
        past
        for past in status.failures
        if past.node == failure.node
        and past.reason in ("Exited", "Raised", "Frozen", "Stalled", "Unreachable")
        and draft.age_s(past.time) < draft.spec.recovery.avoid_node_seconds
    ]
    if failure.node and len(against_node) >= FAILURES_TO_AVOID_NODE:
        _avoid(draft, failure.node, "RepeatedFailures")


def _amend(draft: Draft, group: GroupStatus, changes: Mapping[str, object]) -> None:
    """Changes the group's last failure, and its entry in the history."""
    entry = [past for past in draft.status.failures if past.group == group.index][-1:]
    for failure in filter(None, [group.last_failure, *entry]):
        for field, value in changes.items():
            setattr(failure, field, value)


def _close(draft: Draft, group: GroupStatus, seconds: float) -> None:
    _amend(draft, group, {"recovery_seconds": round(seconds, 2)})
    assert group.last_failure
    draft.plan.recovered.append(group.last_failure)
    draft.event("Recovered", f"Group {group.index} serves again after {seconds:.1f} s.")


def _announce(draft: Draft, failure: Failure) -> None:
    parts = {"rank": failure.rank, "pod": failure.pod, "node": failure.node}
    place = ", ".join(f"{what} {which}" for what, which in parts.items() if which is not None)
    text = (
        f"{_REMEDIES[failure.remedy].format(failure.group)} ({place or 'no rank named'}): {failure.message}"
    )
    draft.event(failure.reason, with_advice(failure.reason, text), warning=True)


def _avoid(draft: Draft, node: str, reason: Literal["NodeLost", "RepeatedFailures"]) -> None:
    seconds, avoided = draft.spec.recovery.avoid_node_seconds, draft.status.avoided_nodes
    if seconds and all(other.name != node for other in avoided):
        entry = AvoidedNode(name=node, until=draft.after(seconds), reason=reason)
        draft.status.avoided_nodes = [*avoided, entry][-MAX_AVOIDED_NODES:]
        draft.event("NodeAvoided", f"New pods keep off node {node} for {seconds} s ({reason}).", warning=True)
