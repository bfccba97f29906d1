"""Seeded fault histories. A failing one is replayed with `live_through(seed)`."""

import random

import pytest

from support.world import World

HISTORIES = 2000


class History:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.world = World(
            nodes=4,
            replicas=draw.choice([1, 1, 2]),
            group={"size": draw.choice([1, 2, 2, 3])},
            recovery={"restartPolicy": draw.choice(["InPlace", "InPlace", "RecreateGroup"])},
            rollout={"maxSurge": draw.choice([1, "50%"]), "maxUnavailable": draw.choice([0, 0, 1])},
        ).settle()
        self.world.answers_take_s = draw.choice([0, 8])
        self.harmed = set()  # The secrets of the groups that something happened to.
        self.members = {}

    def strike(self):
        world, draw = self.world, self.random
        running = [pod for pod in world.pods.values() if pod.ready and not pod.kill_at]
        kind = draw.choice(["pod", "pod", "node", "spec", "operator"])
        if kind == "pod" and world.pods:
            pod = draw.choice(list(world.pods.values()))
            self.harmed.add(pod.secret)
            harms = [lambda: world.delete(pod), lambda: world.delete(pod, 0)]
            if pod in running and any(p.secret == pod.secret and p.member == 0 for p in running):
                harms += [
                    lambda: world.fail_rank(pod, draw.choice(["Exited", "Raised", "Frozen", "Stalled"])),
                    lambda: world.end(pod, reason=draw.choice(["Error", "OOMKilled"])),
                    lambda: setattr(pod, "hung_at", world.now),
                ]
            draw.choice(harms)()
        elif kind == "node":
            name = draw.choice(["node1", "node2"])
            machine = world.machines[name]
            if draw.random() < 0.4:
                machine.cordoned = not machine.cordoned
            else:
                machine.cut_at = world.now if machine.cut_at is None else None
        elif kind == "spec":
            edits = [{"replicas": draw.randrange(4)}, {"engine": {"image": draw.choice(["new", "missing"])}}]
            world.edit(**draw.choice(edits))
        elif draw.random() < 0.5:
            world.operator_runs = not world.operator_runs
        else:
            world.operator_blind = not world.operator_blind

    def tick(self, step_s, *, crash=False):
        world = self.world
        cut = {name for name, machine in world.machines.items() if machine.cut_at is not None}
        self.harmed |= {pod.secret for pod in world.pods.values() if pod.node in cut}
        before = {(group.index, group.born): group for group in world.groups}
        secrets = {pod.name: pod.secret for pod in world.pods.values()}
        # An operator that crashes has written the status and only some of the actions.
        world.tick(step_s, keep=lambda _: not crash or self.random.random() < 0.5)

        for group in world.groups:
            old = before.get((group.index, group.born))
            if old and old.phase == "Ready" and secrets.get(old.members[0].pod) not in {None, *self.harmed}:
                assert group.members == old.members, "a healthy group restarted"
                assert group.restarts == old.restarts
            if old and old.members and group.members:
                assert all(
                    n.incarnation >= o.incarnation for n, o in zip(group.members, old.members, strict=True)
                )
        leaders = [pod for pod in world.pods.values() if pod.member == 0]
        assert len({leader.secret for leader in leaders}) == len(leaders), "two leaders share a secret"
        for leader in leaders:
            for label in ("oarlock.dev/attempt", "oarlock.dev/revision"):
                assert all(p.labels[label] == leader.labels[label] for p in leader.joined.values()), (
                    "epochs mix"
                )
        if world.operator_runs and not crash:
            current = {g.members[0].pod for g in world.groups if g.members and g.phase != "Draining"}
            # A Service falls back even on terminating pods, so only the label keeps clients away.
            labelled = {pod.name for pod in leaders if "oarlock.dev/serving" in pod.labels and not pod.ended}
            assert labelled <= current, "clients can reach an old leader"
            budget = world.objects["PodDisruptionBudget", "chat"]["spec"]["minAvailable"]
            assert budget >= sum(pod.ready and not pod.kill_at for pod in world.pods.values())

    def converge(self):
        world = self.world
        world.operator_runs, world.operator_blind = True, False
        if world.written.get("engine") == {"image": "missing"}:
            world.edit(engine={})
        for step in range(80):
            self.tick(min(2 + step, 15))
            if world.settled() and all(map(world._runs, world.serving())) and self._no_leftovers():
                break
        else:
            pytest.fail(f"did not converge: {world.status}")
        assert len(world.serving()) == world.spec.replicas
        assert {group.revision for group in world.groups} <= {world.status["updateRevision"]}

    def _no_leftovers(self):
        world = self.world
        members = {member.pod for group in world.groups for member in group.members}
        reachable = {name for name, pod in world.pods.items() if world.machines[pod.node].cut_at is None}
        return reachable == members and all(world._runs(world.pods[name]) for name in members)


def live_through(seed):
    history = History(seed)
    for _ in range(history.random.randint(1, 4)):
        history.strike()
        for _ in range(history.random.randint(0, 3)):
            history.tick(history.random.choice([1, 2, 4, 25]), crash=history.random.random() < 0.15)
    history.converge()


def replay(seeds):
    for seed in seeds:
        try:
            live_through(seed)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


def test_every_history_converges_and_spares_healthy_groups():
    replay(range(HISTORIES))
