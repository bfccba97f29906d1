"""A small model of Kubernetes and of the engine, in which `plan` runs on a simulated clock."""

import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from oarlock_operator.manifests import names
from oarlock_operator.manifests.names import Owner, Settings
from oarlock_operator.plan import plan
from oarlock_operator.plan.actions import Create, Delete, DeletePod, LabelPod, Update
from oarlock_operator.plan.observed import Cause, Contact, Node, Observed, Pod, Report
from oarlock_operator.spec.resource import Spec

OWNER = Owner("chat", "team", "uid-of-chat")
SETTINGS = Settings(engine_image="engine:1", operator_namespace="system")
START = datetime(2030, 1, 1, tzinfo=UTC)
NODE_MARKED_S = 47


def at(seconds):
    return None if seconds is None else START + timedelta(seconds=seconds)


@dataclass
class Machine:
    slots: int
    cordoned: bool = False
    cut_at: float | None = None


@dataclass
class SimPod:
    body: dict
    labels: dict
    scheduling_since: float
    node: str | None = None
    running_since: float | None = None
    ready: bool = False
    waiting: Cause | None = None
    ended: Cause | None = None
    kill_at: float | None = None
    grace_s: int = 0
    hung_at: float | None = None
    # The supervisor's state. Only a leader's is used.
    phase: str = "Starting"
    phase_since: float = 0
    joined: dict = field(default_factory=dict)
    missing: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    def __post_init__(self):
        self.name = self.body["metadata"]["name"]
        self.group = int(self.labels[names.GROUP_LABEL])
        self.member = int(self.labels[names.MEMBER_LABEL])
        self.incarnation = int(self.labels[names.INCARNATION_LABEL])
        self.container = self.body["spec"]["containers"][0]
        self.flags = dict(word[2:].split("=") for word in self.container["command"] if "=" in word)
        env = {variable["name"]: variable.get("value") for variable in self.container["env"]}
        self.secret = (self.group, env["OARLOCK_GROUP_SECRET"])
        terms = self.body["spec"]["affinity"].get("nodeAffinity", {}).values()
        fields = [f for term in terms for f in term["nodeSelectorTerms"][0]["matchFields"]]
        self.avoids = frozenset(requirement["values"][0] for requirement in fields)


class World:
    """An image named `missing` cannot be pulled, and a model named `bad` is refused."""

    def __init__(self, nodes=3, slots=8, **spec):
        self.now = 0
        self.machines = {f"node{n}": Machine(slots) for n in range(1, nodes + 1)}
        self.pods, self.objects, self.status, self.events = {}, {}, {}, []
        self.settings, self.generation, self.written = SETTINGS, 0, {"model": {"name": "org/model"}}
        self.operator_runs, self.operator_blind, self.answers_take_s, self.load_s = True, False, 0, 0
        self.warnings, self.refusals = {}, []
        self.last, self.writes, self.names_used = None, 0, set()
        self._listening = {}
        self.edit(**spec)

    def edit(self, **spec):
        self.written = self.written | spec
        self.spec = Spec.model_validate(self.written)
        self.generation += 1
        return self

    # Looking.

    @property
    def groups(self):
        return self.last.status.groups

    def condition(self, kind):
        return next(condition for condition in self.last.status.conditions if condition.type == kind)

    def member(self, group, member):
        return self.pods[next(g for g in self.groups if g.index == group).members[member].pod]

    def serving(self):
        """The leaders that the client Service reaches."""
        selector = self.objects["Service", "chat"]["spec"]["selector"].items()
        return [p for p in self.pods.values() if selector <= p.labels.items() and p.ready and not p.kill_at]

    def settled(self):
        ready = self.last and self.condition("Ready")
        return (
            ready
            and (ready.status, ready.observed_generation) == ("True", self.generation)
            and not self.last.actions
            and all(group.phase == "Ready" for group in self.groups)
        )

    # Harming.

    def fail_rank(self, pod, reason="Exited"):
        self._fail(self._leader_of(pod), pod, reason)

    def delete(self, pod, grace_s=None):
        grace_s = pod.body["spec"]["terminationGracePeriodSeconds"] if grace_s is None else grace_s
        if grace_s == 0 or not pod.node or (pod.ended and self._node_up(pod)):
            del self.pods[pod.name]
        elif pod.kill_at is None or grace_s < pod.grace_s:
            deleted_at = self.now if pod.kill_at is None else pod.kill_at - pod.grace_s
            pod.kill_at, pod.grace_s = deleted_at + grace_s, grace_s

    def end(self, pod, exit_code=137, reason="Error", message=""):
        pod.ended, pod.ready = Cause(reason, message, exit_code), False

    def cut(self, node):
        self.machines[node].cut_at = self.now

    def heal(self, node):
        self.machines[node].cut_at = None

    # Time.

    def run(self, seconds, step_s=1):
        for _ in range(0, seconds, step_s):
            self.tick(step_s)
        return self

    def until(self, holds, within_s=100, step_s=1):
        """Returns the seconds that it took."""
        began = self.now
        while True:
            self.tick(step_s)
            if holds():
                return self.now - began
            assert self.now - began < within_s, json.dumps(self.status, indent=1)

    def settle(self, within_s=100, step_s=1):
        self.until(self.settled, within_s, step_s)
        return self

    def tick(self, step_s=1, keep=lambda action: True):
        self.now += step_s
        for pod in list(self.pods.values()):
            self._run_kubelet(pod)
        for pod in self.pods.values():
            if pod.member == 0 and self._runs(pod):
                self._run_leader(pod)
        if not self.operator_runs:
            self._listening = {}
            return
        self.last = plan(self.spec, self.observe(), at(self.now))
        status = self.last.status.to_json()
        self.writes += (status != self.status) + len(self.last.actions) + len(self.last.events)
        self.status = status
        self.events += self.last.events
        self._listening = {p.name: self._listening.get(p.name, self.now) for p in self.last.listen_to}
        for action in filter(keep, self.last.actions):
            self._apply(action)

    def observe(self):
        cut = {name: m.cut_at for name, m in self.machines.items() if m.cut_at is not None}
        return Observed(
            owner=OWNER,
            generation=self.generation,
            settings=self.settings,
            status=self.status,
            pods={name: self._view(pod) for name, pod in self.pods.items()},
            objects=self.objects,
            nodes={name: Node(m.cordoned, not self._marked(name)) for name, m in self.machines.items()},
            contacts={
                n: self._contact(self.pods[n], t) for n, t in self._listening.items() if n in self.pods
            },
            lease_still_s={name: self.now - cut_at for name, cut_at in cut.items()},
            warnings=self.warnings,
            refusals=self.refusals,
        )

    def _apply(self, action):
        match action:
            case Create({"kind": "Pod", "metadata": metadata} as body):
                assert metadata["name"] not in self.pods
                self.names_used.add(metadata["name"])
                self.pods[metadata["name"]] = SimPod(body, dict(metadata["labels"]), self.now)
            case Create(body) | Update(body):
                stored = body | {"metadata": body["metadata"] | {"uid": "uid"}}
                if "spec" in body:
                    stored["spec"] = {k: v for k, v in body["spec"].items() if v is not None}
                self.objects[body["kind"], body["metadata"]["name"]] = stored
            case Delete(kind, name):
                del self.objects[kind, name]
            case LabelPod(pod, labels):
                self.pods[pod.name].labels = {k: v for k, v in (pod.labels | labels).items() if v}
            case DeletePod(pod, grace_s):
                self._apply(LabelPod(pod, {names.SERVING_LABEL: None}))
                self.delete(self.pods[pod.name], grace_s)

    # Kubernetes.

    def _node_up(self, pod):
        return self.machines[pod.node].cut_at is None

    def _marked(self, node):
        cut_at = self.machines[node].cut_at
        return cut_at is not None and self.now - cut_at >= NODE_MARKED_S

    def _run_kubelet(self, pod):
        if not pod.node:
            self._schedule(pod)
        elif not self._node_up(pod):
            pod.ready = pod.ready and not self._marked(pod.node)
        elif pod.kill_at and (pod.ended or pod.running_since is None or self.now >= pod.kill_at):
            del self.pods[pod.name]
        elif pod.container["image"] == "missing":
            pod.waiting = Cause("ImagePullBackOff", 'Back-off pulling image "missing"')
        elif pod.running_since is None:
            if not pod.waiting and pod.name not in self.warnings:
                pod.running_since = pod.phase_since = self.now
        elif pod.container["command"][2] == "bad":
            self.end(pod, 2, message="No model is named bad.")
        elif pod.hung_at is not None and self.now - pod.hung_at >= 35:
            self.end(pod)  # The liveness probe.
        elif pod.hung_at is not None and self.now - pod.hung_at >= 15:
            pod.ready = False

    def _schedule(self, pod):
        placed = [other for other in self.pods.values() if other.node and not other.ended]
        used = Counter(other.node for other in placed)
        mates = {other.node for other in placed if other.secret == pod.secret}
        tolerant = "tolerations" in pod.body["spec"]
        fits = [
            name
            for name, machine in self.machines.items()
            if used[name] < machine.slots and name not in pod.avoids
            if (tolerant or not machine.cordoned) and not self._marked(name)
        ]
        if fits:
            pod.node, pod.scheduling_since = min(fits, key=lambda n: (n in mates, used[n])), self.now

    def _view(self, pod):
        running = pod.running_since is not None
        return Pod(
            name=pod.name,
            uid=pod.name,
            labels=pod.labels,
            avoids=pod.avoids,
            node=pod.node,
            ip="address" if running else None,
            ready=pod.ready,
            probe_failing=running and not pod.ready and self._node_up(pod),
            scheduling_since=at(pod.scheduling_since),
            running_since=None if pod.ended else at(pod.running_since),
            unschedulable=None if pod.node else "0/3 nodes are available: 3 Insufficient nvidia.com/gpu.",
            waiting=pod.waiting,
            ended=pod.ended,
            kill_at=at(pod.kill_at),
            grace_s=pod.grace_s,
        )

    # The engine.

    def _silent_since(self, pod):
        return pod.hung_at if pod.hung_at is not None else self.machines[pod.node].cut_at

    def _runs(self, pod):
        alive = pod.name in self.pods and pod.running_since is not None and not pod.ended
        return alive and self._silent_since(pod) is None

    def _leader_of(self, pod):
        return next((p for p in self.pods.values() if p.secret == pod.secret and p.member == 0), None)

    def _enter(self, leader, phase):
        leader.phase, leader.phase_since = phase, self.now

    def _fail(self, leader, pod, reason):
        time = max([self.now, *(failure["time"] + 0.001 for failure in leader.failures)])
        failure = {"time": time, "reason": reason, "message": "It broke.", "traceback": "Traceback: line 7"}
        place = {"rank": pod.member, "node_rank": pod.member, "host": pod.name, "device": "cpu"}
        leader.failures = [*leader.failures, failure | place][-10:]
        self._enter(leader, "Recovering" if leader.flags["restart-policy"] == "InPlace" else "Failed")

    def _run_leader(self, leader):
        waited_s = self.now - leader.phase_since
        peers = [pod for pod in self.pods.values() if pod.secret == leader.secret and self._runs(pod)]
        if leader.kill_at and self.now - (leader.kill_at - leader.grace_s) >= self.answers_take_s:
            for pod in peers:
                self.end(pod, 0, "Completed")
            return
        if leader.phase == "Failed":
            leader.ready = False
            for pod in peers if waited_s >= 3 else []:
                self.end(pod, 1, message=json.dumps(leader.failures[-1]))
            return
        for pod in peers:
            old = leader.joined.setdefault(pod.member, pod)
            if pod.incarnation > old.incarnation:
                leader.joined[pod.member] = pod
                if leader.phase == "Ready":
                    self._fail(leader, old, "Exited")
            elif pod is not old:
                self.end(pod, 0, "Completed")  # Released, or fenced out.

        def lost(pod):
            since = pod and self._silent_since(pod)
            return not pod or (not self._runs(pod) and (since is None or self.now - since >= 3))

        leader.missing = [m for m in range(int(leader.flags["nnodes"])) if lost(leader.joined.get(m))]
        loaded = all(self.now - pod.running_since >= self.load_s for pod in leader.joined.values())
        if leader.phase == "Ready" and leader.missing:
            self._fail(leader, leader.joined[leader.missing[0]], "Unreachable")
        elif loaded and not leader.missing and leader.phase != "Ready" and leader.phase_since < self.now:
            if leader.phase == "Recovering":
                leader.failures[-1]["recovered_in"] = 1.25
            self._enter(leader, "Ready")
        if leader.phase == "Recovering" and waited_s > int(leader.flags["recovery-timeout"]):
            leader.ready = False
        if leader.phase == "Ready":
            for pod in filter(self._runs, leader.joined.values()):
                pod.ready = True

    def _contact(self, pod, listening_since):
        if self.operator_blind or not self._runs(pod):
            since = (
                listening_since if self.operator_blind else max(listening_since, self._silent_since(pod) or 0)
            )
            return Contact(
                silent_s=self.now - since, node_answers=not self.operator_blind and self._node_up(pod)
            )
        if pod.member:
            leader = self._leader_of(pod)
            heard = leader and leader.joined.get(pod.member) is pod
            since = heard and self._silent_since(leader)
            return Contact(
                Report(phase="Ready", leader_age=(self.now - since if since else 0.1) if heard else None)
            )
        ranks = [{"host": member.name} for member in pod.joined.values()]
        report = Report(phase=pod.phase, missing=pod.missing, ranks=ranks, failures=pod.failures)
        return Contact(report, phase_s=self.now - max(pod.phase_since, listening_since))
