"""Heals one group by the cheapest way that works, and keeps its phase."""

from oarlock_operator.plan import history, placement
from oarlock_operator.plan.draft import Draft
from oarlock_operator.plan.verdicts import Fault, group_fault, pod_faults
from oarlock_operator.spec.status import GroupStatus, Remedy

# A group that has been ready for this long starts its backoff afresh.
STABLE_S = 300
_FIRST_RETRY_OF_PERMANENT_S = 60


def heal(draft: Draft, group: GroupStatus) -> None:
    if not group.members:
        if group.retry_at is None or draft.now >= group.retry_at:
            draft.start_pods(group)
        return
    _note_progress(draft, group)
    revision = draft.revisions.get(group.revision)
    in_place = revision is not None and revision.in_place
    faults, gave_up = pod_faults(draft, group), group_fault(draft, group)

    def replaceable(fault: Fault) -> bool:
        """A worker that never served would only fail again, so its group backs off instead."""
        return (
            bool(fault.member) and group.members[fault.member or 0].stage == "Served" and not fault.permanent
        )

    remedy: Remedy = "RecreateGroup"
    if not gave_up and (not faults or (in_place and all(map(replaceable, faults)))):
        remedy = "ReplacePod" if faults else "RestartInPlace"
    # A replacement is recorded with its verdict, which may be about another pod than the report.
    recreating = remedy == "RecreateGroup" or not in_place
    history.record_reported(draft, group, "RecreateGroup" if recreating else "RestartInPlace")

    if remedy == "RecreateGroup":
        _recreate(draft, group, next(filter(None, [*faults, gave_up])))
        return
    for fault in faults:
        assert fault.member is not None
        history.record_fault(draft, group, fault, remedy)
        group.members[fault.member] = draft.new_member(group, fault.member)
    placement.unblock(draft, group)
    if group.members:
        _update_phase(draft, group)


def _note_progress(draft: Draft, group: GroupStatus) -> None:
    report = draft.report(group)
    stepping = {rank.host for rank in report.ranks} if report and report.phase == "Ready" else set()
    for index, (member, pod) in enumerate(zip(group.members, draft.pods(group), strict=True)):
        if pod:
            member.node = pod.node
            # A leader serves once the Service has it. A worker does as soon as its leader says so.
            if pod.ready or (index > 0 and pod.name in stepping):
                member.stage = "Served"
            elif member.stage == "Planned":
                member.stage = "Created"


def _recreate(draft: Draft, group: GroupStatus, fault: Fault) -> None:
    history.record_fault(draft, group, fault, "RecreateGroup")
    doubling = 2 ** min(group.backoff_level, 20)
    wait_s = (
        _FIRST_RETRY_OF_PERMANENT_S * doubling if fault.permanent else doubling * bool(group.backoff_level)
    )
    wait_s = min(wait_s, draft.spec.recovery.max_backoff_seconds)
    group.backoff_level += 1
    group.members, group.retry_at = [], draft.after(wait_s)
    assert group.last_failure
    cause = group.last_failure
    draft.set_phase(group, "Stalled" if fault.permanent else "Backoff", cause.reason, cause.message)
    if not wait_s:
        draft.start_pods(group)


def _update_phase(draft: Draft, group: GroupStatus) -> None:
    leader, report = draft.pods(group)[0], draft.report(group)
    whole = all(member.stage == "Served" for member in group.members)
    if whole and leader and leader.ready and (report is None or report.phase == "Ready"):
        if not group.has_served:
            draft.event("GroupReady", f"Group {group.index} serves revision {group.revision}.")
        group.has_served = True
        draft.set_phase(group, "Ready")
        history.record_recovery(draft, group)
        if draft.age_s(group.since) >= STABLE_S:
            group.backoff_level = 0
        return
    obstacle = placement.obstacle(draft, group)
    message = (report and report.message) or "Its pods are not ready yet."
    if group.members[0].stage == "Served":
        draft.set_phase(group, "Recovering", *(obstacle or ("Recovering", message)))
    elif obstacle:
        draft.set_phase(group, "Pending", *obstacle)
    else:
        draft.set_phase(group, "Starting", "Starting", message)
