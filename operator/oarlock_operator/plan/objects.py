"""Makes the objects around the pods match what the groups need."""

from collections.abc import Iterator

from oarlock_operator.manifests import objects
from oarlock_operator.plan.actions import Create, Delete, Update
from oarlock_operator.plan.draft import Draft
from oarlock_operator.spec.base import Json


def sync_objects(draft: Draft) -> None:
    actions, unwanted = draft.plan.actions, dict(draft.observed.objects)
    for wanted in _wanted(draft):
        found = unwanted.pop((wanted["kind"], wanted["metadata"]["name"]), None)
        if found is None:
            actions.append(Create(wanted))
        elif (repaired := _repaired(found, wanted)) != found:
            actions.append(Update(repaired))
    for (kind, name), body in unwanted.items():
        if "deletionTimestamp" not in body["metadata"]:
            actions.append(Delete(kind, name, body["metadata"]["uid"]))


def _repaired(found: Json, wanted: Json) -> Json:
    """`found` with the operator's labels and fields put back. What others added stays."""
    labels = found["metadata"].get("labels", {}) | wanted["metadata"]["labels"]
    repaired = found | {"metadata": found["metadata"] | {"labels": labels}}
    if "spec" in wanted:
        repaired["spec"] = {k: v for k, v in (found["spec"] | wanted["spec"]).items() if v is not None}
    return repaired


def _wanted(draft: Draft) -> Iterator[Json]:
    owner, spec, status, observed = draft.owner, draft.spec, draft.status, draft.observed
    in_use = {status.current_revision, status.update_revision, *(group.revision for group in status.groups)}
    for name, stored in draft.revisions.items():
        if name in in_use:
            yield objects.controller_revision(owner, name, stored, observed.generation)
    yield objects.client_service(owner)
    yield objects.deployment_policy(owner, spec.network, observed.settings)
    if spec.network.inference_pool:
        yield objects.inference_pool(owner, spec.network.inference_pool)

    # Every pod that is or may become ready, so that the budget never has one to spare.
    pods = {member.pod for group in status.groups for member in group.members}
    pods |= {pod.name for pod in observed.pods.values() if not pod.kill_at and not pod.ended}
    yield objects.disruption_budget(owner, len(pods))

    for group in status.groups:
        revision = draft.revisions.get(group.revision)
        if revision is None or revision.size > 1:
            yield objects.leader_service(owner, group)
            yield objects.group_policy(owner, group)
        if revision and revision.gang and group.members:
            yield objects.pod_group(
                owner, group, revision.gang, revision.template["spec"].get("priorityClassName")
            )
