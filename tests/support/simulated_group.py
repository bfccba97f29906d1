"""The real `Leader`, `Pulse` and `next_action`, with simulated processes, network and time."""

from dataclasses import dataclass, field

from oarlock.config.recovery import RecoveryConfig
from oarlock.group.leader import Leader
from oarlock.group.messages import TICK_S, Fault, Heartbeat, RankReport, next_action
from oarlock.group.verdicts import Pulse, Vitals
from oarlock.messages.launch import Capacity, RankReady

CAPACITY = Capacity(
    max_model_len=8, num_blocks=1, vocab_size=8, hidden_size=8, dtype="float32", takes_images=False
)
READY = RankReady(capacity=CAPACITY, device="cpu", transport="gloo")


@dataclass
class Rank:
    number: int
    epoch: int
    load_left: int
    condition: str = "well"  # or dead, raised, stopped, stuck, starved, symptom
    step: int = 0
    marks: int = 0
    advances: int = 0
    beats: int = 0
    ready: bool = False
    frozen: bool = False
    pulse: Pulse = field(default_factory=Pulse)

    def report(self, busy):
        kind = {"dead": "Exited", "raised": "Raised", "symptom": "Symptom"}.get(self.condition)
        kind = "Frozen" if self.frozen else kind
        return RankReport(
            rank=self.number,
            pid=1,
            step=self.step,
            open=busy,
            num_marks=self.marks,
            num_advances=self.advances,
            starved=self.pulse.starved,
            ready=READY if self.ready else None,
            fault=kind and Fault(kind, "injected"),
        )


@dataclass
class Member:
    instance: str
    node_rank: int
    incarnation: int = 0
    prepare_left: int = 0
    leader: str = ""
    fingerprint: str = "same"
    settings: dict = field(default_factory=dict)
    epoch: int = 0
    sequence: int = 0
    ranks: list = field(default_factory=list)
    clear: bool = True
    cut_off: bool = False
    leaving: bool = False
    ending: object = None

    def heartbeat(self, busy):
        self.sequence += 1
        return Heartbeat(
            instance=self.instance,
            sequence=self.sequence,
            node_rank=self.node_rank,
            incarnation=self.incarnation,
            host=self.instance,
            settings=self.settings,
            leader=self.leader,
            fingerprint=None if self.prepare_left else self.fingerprint,
            preparing="fetching" if self.prepare_left else "",
            epoch=self.epoch,
            ranks=[rank.report(busy) for rank in self.ranks],
            clear=self.clear,
            leaving=self.leaving,
        )


class Group:
    def __init__(self, random, nnodes=2, ranks_per_node=1, **config):
        self.random = random
        self.config = RecoveryConfig(**config)
        self.size = nnodes * ranks_per_node
        self.ranks_per_node = ranks_per_node
        self.now = 0
        self.busy = True
        self.in_step = {}
        self.load_ticks = 2
        self.leader = Leader("m0", nnodes, self.config, lambda: self.in_step, lambda: self.now * TICK_S)
        self.leader.api_ready = True
        self.members = [Member(f"m{node}", node) for node in range(nnodes)]
        self.forked = {}  # every rank that there ever was, by (epoch, number), with its member
        self._in_transit = []

    def add_member(self, node_rank, **fields):
        self.members.append(Member(f"m{len(self.members)}", node_rank, **fields))
        return self.members[-1]

    def live_ranks(self):
        return [
            rank for member in self.members if not (member.clear or member.ending) for rank in member.ranks
        ]

    def rank(self, number):
        return self.forked[self.leader.epoch, number][0]

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.tick()

    def run_until(self, condition, seconds=60):
        """Returns how long it took."""
        start = self.now
        while not condition():
            assert (self.now - start) * TICK_S < seconds, self.leader.status()
            self.tick()
        return (self.now - start) * TICK_S

    def settle(self):
        return self.run_until(lambda: self.leader.phase == "Ready")

    def tick(self):
        self.now += 1
        self._run_ranks()
        for member in self.members:
            if not member.ending:
                member.prepare_left = max(0, member.prepare_left - 1)
                self._post(member, member.heartbeat(self.busy))
        self._deliver()
        self.leader.tick()
        self._check()

    def _run_ranks(self):
        live = self.live_ranks()
        for rank in live:
            runs = rank.condition not in ("dead", "stopped", "starved")
            rank.beats += runs
            state = {"stopped": "stopped", "starved": "running"}.get(rank.condition, "sleeping")
            rank.pulse.observe(rank.beats, Vitals(0.0, state))
            rank.frozen |= rank.condition != "dead" and rank.pulse.lifeless_s >= self.config.frozen_timeout
        for rank in live:
            if rank.condition != "well":
                continue
            peers = [self.forked.get((rank.epoch, number)) for number in range(self.size)]
            reachable = all(peers) and not any(member.cut_off for _, member in peers)
            if rank.load_left:
                rank.load_left -= 1
                rank.advances += 1
            elif (rank.ready and not self.busy) or not reachable:
                continue
            elif any(peer.condition == "dead" or peer not in live for peer, _ in peers):
                rank.condition = "symptom"
            elif all(peer.marks >= rank.marks for peer, _ in peers):
                rank.ready |= rank.marks > 0
                rank.marks += 1

    def _post(self, member, message):
        """Workers' messages may come late, and so out of order."""
        late = member.node_rank and self.random.random() < 0.1
        self._in_transit.append((self.now + late, member, message))

    def _deliver(self):
        due = [item for item in self._in_transit if item[0] <= self.now]
        self._in_transit = [item for item in self._in_transit if item[0] > self.now]
        due[1:] = self.random.sample(due[1:], len(due[1:]))
        due.sort(key=lambda item: item[1].node_rank > 0)
        due = [(member, heartbeat) for _, member, heartbeat in due if not member.cut_off]
        for _, heartbeat in due:
            self.leader.hear(heartbeat)
        status = self.leader.status()
        for member, heartbeat in due:
            if not member.ending:
                self._follow(member, self.leader.order(heartbeat, status))

    def _follow(self, member, order):
        member.leader = order.status.instance
        action = next_action(order, member.heartbeat(self.busy))
        if action == "kill":
            member.clear = self.random.random() < 0.8  # a process may take a while to go
            for rank in member.ranks:
                rank.condition = "dead"
        elif action == "fork":
            member.epoch, member.clear = order.status.epoch, False
            first = member.node_rank * self.ranks_per_node
            member.ranks = [
                Rank(first + i, member.epoch, self.load_ticks) for i in range(self.ranks_per_node)
            ]
            for rank in member.ranks:
                assert (rank.epoch, rank.number) not in self.forked, "two processes hold one rank"
                self.forked[rank.epoch, rank.number] = rank, member
        member.ending = order.ending

    def _check(self):
        if self.leader.generating:
            seated = {seat.heartbeat.instance for seat in self.leader.roster.seats.values()}
            for number in range(self.size):
                rank, member = self.forked[self.leader.epoch, number]
                assert rank.ready and member.instance in seated and member.epoch == self.leader.epoch
