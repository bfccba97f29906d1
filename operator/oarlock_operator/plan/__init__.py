"""The operator's every decision, as one pure function of what it can see."""

from datetime import datetime

from oarlock_operator.manifests.merge import SpecError
from oarlock_operator.manifests.names import INCARNATION_LABEL
from oarlock_operator.manifests.pod import member_pod, tolerates_cordon
from oarlock_operator.manifests.revision import Revision, render, revision_name
from oarlock_operator.plan import conditions, history, moves, objects, pods, recovery, rollout
from oarlock_operator.plan.actions import Plan
from oarlock_operator.plan.draft import Draft
from oarlock_operator.plan.observed import Cause, Observed
from oarlock_operator.spec.resource import Spec
from oarlock_operator.spec.status import GroupStatus, Member


def plan(spec: Spec, observed: Observed, now: datetime) -> Plan:
    draft = Draft(spec, observed, now)
    _catch_up_incarnation(draft)
    invalid = _choose_revision(draft)

    # First decide, in status, which groups and members should exist.
    history.forget_expired_avoidance(draft)
    for group in draft.active_groups():
        recovery.heal(draft, group)
    pods.forget_drained_groups(draft)
    moves.move_off_cordoned_nodes(draft)
    if not invalid:
        rollout.converge(draft)

    # Then make the cluster match.
    objects.sync_objects(draft)
    pods.sync_pods(draft)
    conditions.summarize(draft, invalid)
    if any(group.phase != "Ready" for group in draft.status.groups):
        draft.look_again_soon()
    return draft.plan


def _catch_up_incarnation(draft: Draft) -> None:
    """A pod newer than the status means a stale view. Changing the status makes its write fail."""
    for pod in draft.observed.pods.values():
        if (label := pod.labels.get(INCARNATION_LABEL, "")).isdecimal():
            draft.status.incarnation = max(draft.status.incarnation, int(label))


def _choose_revision(draft: Draft) -> Cause | None:
    """Finds or renders the spec's revision. If there can be none, the groups carry on as they are."""
    name = revision_name(draft.owner, draft.spec)
    if name not in draft.revisions:
        try:
            draft.revisions[name] = _tried_out(draft, render(draft.spec, draft.observed.settings))
        except SpecError as error:
            draft.status.update_revision = None
            return Cause("InvalidSpec", f"{error}.")
        except (AttributeError, KeyError, TypeError) as error:  # The CRD cannot check podTemplate.
            draft.status.update_revision = None
            return Cause("InvalidSpec", f"podTemplate is not shaped like a pod: {error}.")
    elif _needs_new_settings(draft, name):
        # A revision's data cannot change. This pass deletes it, and the next renders it afresh.
        del draft.revisions[name]
        for group in draft.active_groups():
            if group.revision == name:
                group.members = []
                draft.set_phase(
                    group, "Pending", "Scheduling", "The operator's settings for it have changed."
                )
    draft.status.update_revision = name
    return None


def _needs_new_settings(draft: Draft, name: str) -> bool:
    """Whether a revision that never ran is stuck on an image, pull secret or CA since corrected."""
    groups = [group for group in draft.status.groups if group.revision == name]
    if name == draft.status.current_revision or any(group.has_served for group in groups):
        return False
    stuck = any(group.reason in ("ImageMissing", "SetupFailing", "StartRefused") for group in groups)
    return stuck and render(draft.spec, draft.observed.settings) != draft.revisions[name]


def _tried_out(draft: Draft, revision: Revision) -> Revision:
    """Makes a pod of it now, so that a misshapen template cannot break a later recovery."""
    members = [Member(pod="trial", incarnation=0)] * 2
    group = GroupStatus(index=0, phase="Pending", since=draft.now, revision="trial", born=0, members=members)
    member_pod(draft.owner, revision, group, 1, {"trial"})
    tolerates_cordon(revision)
    return revision
