"""Pods that do not run yet: says why, and clears the obstacles of the operator's own making."""

import random

from oarlock_operator.plan.draft import Draft
from oarlock_operator.plan.observed import Pod
from oarlock_operator.spec.status import GroupStatus

# A doubtful node is better than none: after this long unschedulable, avoidance is lifted.
AVOIDANCE_PATIENCE_S = 30
# Setting up a pod normally takes less. After it, the kubelet's events are worth reading.
_SETUP_S = 5
# Reasons under which a pod is merely on its way, least far first.
UNDER_WAY = ("Scheduling", "Creating")
_IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}


def unblock(draft: Draft, group: GroupStatus) -> None:
    pods, revision = draft.pods(group), draft.revisions.get(group.revision)
    if revision is None:
        if any(member.stage == "Planned" for member in group.members):
            draft.start_pods(group)
        return
    serving = group.members[0].stage == "Served"
    for index, pod in enumerate(pods):
        if pod and pod.unschedulable is not None and pod.avoids:
            if draft.age_s(pod.scheduling_since) >= AVOIDANCE_PATIENCE_S:
                _lift_avoidance(draft, pod)
            if not pod.avoids <= draft.excluded_nodes(revision):  # A pod's affinity cannot change.
                if not serving:
                    draft.start_pods(group)
                    return
                group.members[index] = draft.new_member(group, index)

    held_s = [draft.age_s(pod.scheduling_since) for pod in pods if pod and pod.node]
    half_placed = 0 < len(held_s) < len(pods) and not serving and not revision.gang
    if half_placed and min(held_s) >= draft.spec.group.placement_seconds:
        # Rivals must not come back at the same moment, or they would split the room again.
        wait_s = random.Random(group.members[0].pod).uniform(5, 60)
        message = f"Only {len(held_s)} of its {len(pods)} pods found a node, so it let them go for a while."
        group.members, group.retry_at = [], draft.after(round(wait_s, 1))
        draft.set_phase(group, "Backoff", "HalfPlaced", message)
        draft.event("HalfPlaced", f"Group {group.index}: {message}", warning=True)


def obstacle(draft: Draft, group: GroupStatus) -> tuple[str, str] | None:
    """The reason and message of the pod that is worst off, or None if all run."""
    found = [
        _explain(draft, pod) if pod else ("Scheduling", "Its pods are being created.")
        for pod in draft.pods(group)
        if not pod or not pod.running_since
    ]
    return min(found, key=lambda it: UNDER_WAY.index(it[0]) if it[0] in UNDER_WAY else -1, default=None)


def _lift_avoidance(draft: Draft, pod: Pod) -> None:
    avoided = draft.status.avoided_nodes
    if lifted := [node.name for node in avoided if node.name in pod.avoids]:
        draft.status.avoided_nodes = [node for node in avoided if node.name not in lifted]
        draft.event(
            "AvoidanceLifted", f"Pod {pod.name} fits nowhere else, so {', '.join(lifted)} may be used again."
        )


def _explain(draft: Draft, pod: Pod) -> tuple[str, str]:
    if pod.unschedulable is not None:
        no_claim = "persistentvolumeclaim" in pod.unschedulable.lower()
        # The scheduler goes on to say why preemption would not help, at length.
        cause = pod.unschedulable.partition(" preemption:")[0]
        return "ClaimMissing" if no_claim else "Unschedulable", f"Pod {pod.name} has no node: {cause}"
    if not pod.node:
        return "Scheduling", f"Pod {pod.name} waits for the scheduler."
    if pod.waiting and pod.waiting.reason in _IMAGE_REASONS:
        return "ImageMissing", f"Pod {pod.name}: {pod.waiting.message}"
    # A volume that cannot be mounted shows in events only.
    if not pod.waiting and not pod.ip and draft.age_s(pod.scheduling_since) >= _SETUP_S:
        draft.plan.unexplained.append(pod)
    trouble = pod.waiting.message if pod.waiting else draft.observed.warnings.get(pod.name)
    if not trouble:
        return "Creating", f"Pod {pod.name} waits for its image and volumes on {pod.node}."
    lowered = trouble.lower()
    if "secret" in lowered and any(sign in lowered for sign in ("not found", "find key", "non-existent")):
        return "SecretMissing", f"Pod {pod.name}: {trouble}"
    return "ContainerError" if pod.waiting else "SetupFailing", f"Pod {pod.name}: {trouble}"
