"""Decides which pods of a group are lost. Silence alone never is a verdict: it takes a witness."""

from dataclasses import dataclass

from pydantic import ValidationError

from oarlock_operator.plan.draft import Draft
from oarlock_operator.plan.observed import Cause, Pod, RankFailure
from oarlock_operator.spec.status import GroupStatus

EXIT_PERMANENT = 2
# A worker that the operator can reach but its leader cannot gets this many bounds to return.
_PARTITION_PATIENCE = 5
# Silence counts from a pod's last report, and its cause may have come up to a second later.
_PAST_LAST_REPORT_S = 1.5


@dataclass(frozen=True)
class Fault:
    member: int | None
    reason: str
    message: str
    permanent: bool = False
    reported: bool = False  # The engine has told of it, so it is already in the history.


def final_words(pod: Pod | None) -> RankFailure | None:
    """The failure that a supervisor left in its termination log."""
    if not pod or not pod.ended:
        return None
    try:
        return RankFailure.model_validate_json(pod.ended.message)
    except ValidationError:
        return None


def pod_faults(draft: Draft, group: GroupStatus) -> list[Fault]:
    """One fault for each lost member, causes before their likely consequences."""
    faults = []
    for index, (member, pod) in enumerate(zip(group.members, draft.pods(group), strict=True)):
        if pod is None and member.stage == "Planned":
            continue
        if pod is None or pod.kill_at:
            faults.append(Fault(index, "PodLost", f"Pod {member.pod} was deleted."))
        elif pod.ended:
            faults.append(_ended(index, pod, pod.ended, served=member.stage == "Served"))
        elif fault := _silent(draft, group, index, pod):
            faults.append(fault)
    return sorted(faults, key=lambda f: (not f.permanent, f.reason != "OutOfMemory", f.reported))


def group_fault(draft: Draft, group: GroupStatus) -> Fault | None:
    """Whether the leader has given up, or has waited too long."""
    contact, bounds = draft.contact(group.members[0]), draft.spec.recovery
    report = contact.report
    if report is None:
        return None
    if report.phase == "Failed":
        last = report.failures[-1] if report.failures else None
        message = report.message or "The engine gave up."
        return Fault(None, last.reason if last else "Exited", message, reported=last is not None)
    # The engine gives up by itself at the bound. This is for one that does not, or waits for a member.
    overdue = report.phase == "Recovering" and contact.phase_s > 2 * bounds.recovery_seconds
    if overdue and not _replacement_under_way(draft, group, report.missing):
        message = f"The recovery did not end within {2 * bounds.recovery_seconds} s."
        return Fault(None, "RecoveryTimeout", message)
    missing = [index for index in report.missing if 0 <= index < len(group.members)]
    if report.phase == "Starting" and missing:
        all_run_s = min(draft.age_s(pod.running_since) if pod else 0 for pod in draft.pods(group))
        if min(all_run_s, contact.phase_s) > bounds.rendezvous_seconds:
            pod = group.members[missing[0]].pod
            message = f"Pod {pod} ran for {bounds.rendezvous_seconds} s without reaching its leader."
            return Fault(missing[0], "RendezvousTimeout", message)
    return None


def _replacement_under_way(draft: Draft, group: GroupStatus, missing: list[int]) -> bool:
    """It pulls its image or loads its weights, which a whole new group would only begin again."""

    def under_way(index: int, pod: Pod) -> bool:
        if pod.running_since is None:
            return bool(pod.node) and not (pod.waiting or draft.observed.warnings.get(pod.name))
        return index not in missing or draft.age_s(pod.running_since) < draft.spec.recovery.rendezvous_seconds

    return any(
        index and pod and group.members[index].stage != "Served" and under_way(index, pod)
        for index, pod in enumerate(draft.pods(group))
    )


def _ended(index: int, pod: Pod, end: Cause, *, served: bool) -> Fault:
    if end.reason == "OOMKilled":
        return Fault(index, "OutOfMemory", f"Pod {pod.name} ran out of memory.", permanent=not served)
    if end.exit_code == EXIT_PERMANENT:
        return Fault(index, "StartRefused", end.message.strip(), permanent=True)
    if failure := final_words(pod):
        return Fault(index, failure.reason, failure.message, reported=True)
    how = end.reason if end.exit_code is None else f"exit code {end.exit_code}"
    last_line = end.message.strip().rpartition("\n")[2]
    return Fault(index, "PodLost", f"Pod {pod.name} ended ({how}). {last_line}".strip())


def _silent(draft: Draft, group: GroupStatus, index: int, pod: Pod) -> Fault | None:
    """Asks for the evidence that it lacks, and judges by what it has."""
    member, bounds = group.members[index], draft.spec.recovery
    contact, leader = draft.contact(member), draft.contact(group.members[0])
    unready = member.stage == "Served" and not pod.ready
    missed = leader.report is not None and index in leader.report.missing
    leader_silent = leader.report is None and (leader.silent_s > 0 or member.stage != "Served")
    in_doubt = missed or leader_silent or (index == 0 and unready)
    if pod.ip and (index == 0 or in_doubt):
        draft.plan.listen_to.append(pod)
    if not in_doubt or not pod.node:
        return None
    draft.look_again_soon()

    heard = _workers_hear_leader(draft, group) if index == 0 else None
    # An operator that is cut off together with one member would agree with it about all the others.
    in_touch = contact.silent_s - draft.observed.api_heard_s >= _PAST_LAST_REPORT_S
    silent = in_touch and contact.silent_s >= bounds.unreachable_seconds
    # The Service drops a leader whose node is out of touch, even while others hear it.
    useless = ((silent or not pod.ip) and not heard) or (index == 0 and unready)
    if useless and draft.observed.lease_still_s.get(pod.node, 0) >= bounds.node_lost_seconds:
        return Fault(index, "NodeLost", f"Node {pod.node}, with pod {pod.name}, stopped renewing its Lease.")

    witness = None
    if silent:
        if heard is False:
            witness = "its workers"
        elif missed and member.stage == "Served":
            witness = "its leader"
        elif pod.probe_failing and unready and not heard and contact.silent_s >= bounds.node_lost_seconds:
            witness = "its kubelet"
    if witness:
        reason = "PodLost" if contact.node_answers else "NodeLost"
        return Fault(
            index, reason, f"Pod {pod.name} on {pod.node} answers neither the operator nor {witness}."
        )

    unheard_s = (contact.report and contact.report.leader_age) or 0
    if missed and unheard_s >= _PARTITION_PATIENCE * bounds.unreachable_seconds:
        return Fault(index, "Unreachable", f"Pod {pod.name} on {pod.node} runs, but cannot reach its leader.")
    return None


def _workers_hear_leader(draft: Draft, group: GroupStatus) -> bool | None:
    """None if no worker can say."""
    reports = [draft.contact(worker).report for worker in group.members[1:]]
    ages = [report.leader_age for report in reports if report and report.leader_age is not None]
    return min(ages) < draft.spec.recovery.unreachable_seconds if ages else None
