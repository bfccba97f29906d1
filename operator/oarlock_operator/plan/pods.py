"""Makes the pods match the members in status."""

from collections import defaultdict

from oarlock_operator.manifests import names
from oarlock_operator.manifests.pod import member_labels, member_pod
from oarlock_operator.plan.actions import Create, DeletePod, EnsureSecret, LabelPod
from oarlock_operator.plan.draft import Draft
from oarlock_operator.plan.observed import Pod
from oarlock_operator.spec.status import GroupStatus

# For a pod with nothing to finish: enough to send its clients an error.
SHORT_GRACE_S = 2


def forget_drained_groups(draft: Draft) -> None:
    """A pod on a lost node never goes away, so one that is past its deadline counts as gone."""

    def lingers(pod: Pod | None) -> bool:
        return pod is not None and (pod.kill_at is None or pod.kill_at > draft.now)

    groups = draft.status.groups
    groups[:] = [
        group for group in groups if group.phase != "Draining" or any(map(lingers, draft.pods(group)))
    ]


def sync_pods(draft: Draft) -> None:
    leftovers = dict(draft.observed.pods)
    for group in draft.active_groups():
        _sync_members(draft, group)
        for member in group.members:
            leftovers.pop(member.pod, None)

    by_attempt: dict[str | None, list[Pod]] = defaultdict(list)
    for pod in leftovers.values():
        by_attempt[pod.labels.get(names.ATTEMPT_LABEL)].append(pod)
    for pods in by_attempt.values():
        _retire(draft, pods)


def _sync_members(draft: Draft, group: GroupStatus) -> None:
    actions, revision = draft.plan.actions, draft.revisions.get(group.revision)
    pods = draft.pods(group)
    secret = draft.owner.secret_name(group.index)
    if any(pod is None or (pod.waiting and secret in pod.waiting.message) for pod in pods):
        actions.append(EnsureSecret(group.index))
    for index, pod in enumerate(pods):
        if pod:
            labels = member_labels(draft.owner, group, index)
            if not labels.items() <= pod.labels.items():
                actions.append(LabelPod(pod, dict(labels)))
        elif revision:
            actions.append(
                Create(member_pod(draft.owner, revision, group, index, draft.excluded_nodes(revision)))
            )


def _retire(draft: Draft, pods: list[Pod]) -> None:
    """Removes pods that had the same leader and are members no longer."""
    index = pods[0].labels.get(names.GROUP_LABEL)
    group = next((group for group in draft.status.groups if str(group.index) == index), None)
    leader = next((pod for pod in pods if pod.labels.get(names.MEMBER_LABEL) == "0"), None)

    def finishing(pod: Pod) -> bool:
        """Someone deleted it gracefully, and it still serves."""
        in_time = pod.kill_at is not None and pod.kill_at > draft.now
        node = draft.observed.nodes.get(pod.node or "")
        if node and not node.ready:
            return False
        return in_time and pod.grace_s > SHORT_GRACE_S and pod.running_since is not None and not pod.ended

    drains = False
    if leader and not leader.ended and leader.running_since:
        first = group.members[0] if group and group.phase == "Draining" and group.members else None
        ours = first is not None and first.pod == leader.name and first.stage == "Served"
        drains = finishing(leader) if leader.kill_at else ours or any(map(finishing, pods))
    # A replaced worker serves until its successor joins, unless it holds the only room for it.
    successor_stuck = group is not None and any(p and p.unschedulable is not None for p in draft.pods(group))
    leader_lives = leader is None and group is not None and _led_by(draft, group, pods[0])

    for pod in pods:
        if pod.ended and not pod.kill_at and group and not group.members and group.phase != "Draining":
            continue  # Its log is evidence, until the group's next try.
        if drains and pod is leader and not pod.kill_at:
            draft.plan.actions.append(DeletePod(pod, None))
        elif drains or (leader_lives and finishing(pod) and not successor_stuck):
            draft.look_again_soon()
            if names.SERVING_LABEL in pod.labels:
                draft.plan.actions.append(LabelPod(pod, {names.SERVING_LABEL: None}))
        elif not pod.kill_at or pod.grace_s > SHORT_GRACE_S or names.SERVING_LABEL in pod.labels:
            draft.plan.actions.append(DeletePod(pod, SHORT_GRACE_S))


def _led_by(draft: Draft, group: GroupStatus, pod: Pod) -> bool:
    if group.phase == "Draining" or not group.members:
        return False
    return pod.labels.get(names.ATTEMPT_LABEL) == draft.owner.suffix(group.members[0].incarnation)
