"""A plan in the making, with the look-ups and small steps that all its parts use."""

from datetime import datetime, timedelta

from oarlock_operator.manifests.pod import tolerates_cordon
from oarlock_operator.manifests.revision import Revision
from oarlock_operator.plan.actions import Event, Plan
from oarlock_operator.plan.observed import Contact, Observed, Pod, Report
from oarlock_operator.spec.resource import Spec
from oarlock_operator.spec.status import GroupStatus, Member, Phase, Status

# Status holds one message for each group, and must fit in etcd.
MAX_MESSAGE = 400
_NO_CONTACT = Contact()


def clip(text: str, limit: int = MAX_MESSAGE) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


class Draft:
    def __init__(self, spec: Spec, observed: Observed, now: datetime) -> None:
        self.spec = spec
        self.observed = observed
        self.owner = observed.owner
        self.now = now
        self.status = Status.model_validate(observed.status)
        self.plan = Plan(self.status)
        self.revisions = {
            name: Revision.model_validate(body["data"])
            for (kind, name), body in observed.objects.items()
            if kind == "ControllerRevision"
        }

    def pods(self, group: GroupStatus) -> list[Pod | None]:
        return [self.observed.pods.get(member.pod) for member in group.members]

    def contact(self, member: Member) -> Contact:
        return self.observed.contacts.get(member.pod, _NO_CONTACT)

    def report(self, group: GroupStatus) -> Report | None:
        return self.contact(group.members[0]).report

    def active_groups(self) -> list[GroupStatus]:
        return [group for group in self.status.groups if group.phase != "Draining"]

    def cordoned_nodes(self, group: GroupStatus) -> list[str]:
        nodes = self.observed.nodes
        return sorted(
            {m.node for m in group.members if m.node and m.node in nodes and nodes[m.node].cordoned}
        )

    def excluded_nodes(self, revision: Revision) -> set[str]:
        excluded = {node.name for node in self.status.avoided_nodes}
        if tolerates_cordon(revision):  # Or a moved group could land where it came from.
            excluded |= {name for name, node in self.observed.nodes.items() if node.cordoned}
        return excluded

    def age_s(self, time: datetime | None) -> float:
        return (self.now - time).total_seconds() if time else 0

    def after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def look_again_soon(self) -> None:
        self.plan.again_in_s = 1

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        self.plan.events.append(Event(reason, clip(message, 1000), warning))

    def set_phase(
        self, group: GroupStatus, phase: Phase, reason: str | None = None, message: str | None = None
    ) -> None:
        if group.phase != phase:
            group.phase, group.since = phase, self.now
        group.reason, group.message = reason, message and clip(message)

    def new_member(self, group: GroupStatus, member: int) -> Member:
        self.status.incarnation += 1
        incarnation = self.status.incarnation
        return Member(pod=self.owner.pod_name(group.index, member, incarnation), incarnation=incarnation)

    def start_pods(self, group: GroupStatus) -> None:
        """Gives the group a whole new set of members. Its old pods become leftovers."""
        if group.revision not in self.revisions:  # Someone deleted it.
            group.revision = self.status.update_revision or group.revision
        if revision := self.revisions.get(group.revision):
            group.members = [self.new_member(group, member) for member in range(revision.size)]
            group.retry_at = group.reported_until = None
            self.set_phase(group, "Pending", "Scheduling", "Its pods are being created.")

    def add_group(self, revision: str) -> GroupStatus:
        taken = {group.index for group in self.status.groups}
        index = min(set(range(len(taken) + 1)) - taken)
        born = self.status.incarnation + 1
        group = GroupStatus(index=index, phase="Pending", since=self.now, revision=revision, born=born)
        self.start_pods(group)
        self.status.groups.insert(index, group)
        return group

    def drain(self, group: GroupStatus, reason: str, why: str, *, warning: bool = False) -> None:
        group.replaces = group.retry_at = None
        self.set_phase(group, "Draining", reason, why)
        self.event(reason, f"Draining group {group.index}. {why}", warning=warning)
