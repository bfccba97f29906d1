"""What a rank does once it is ready. An idle rank sleeps on a socket, never in a collective."""

import time
from collections import deque
from typing import NoReturn

import zmq
from msgspec import msgpack
from msgspec.structs import replace

from oarlock.core.channel import PlanReceiver, PlanSender
from oarlock.group.record import RankRecord
from oarlock.group.sockets import Socket
from oarlock.messages.requests import Abort, Command, Outputs, Request
from oarlock.messages.steps import StepPlan
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler

RECEIVE_S = 0.003  # the most that a flood of commands can hold up a step
_POLLIN = int(zmq.POLLIN)


class Leader:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, followers: PlanSender, api: Socket, record: RankRecord
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._followers = followers
        self._api = api
        self._record = record
        self._encoder = msgpack.Encoder()
        self._decoder = msgpack.Decoder(list[Command])
        self._planned_at: deque[float] = deque()
        self._step = 0
        self._reported_load = scheduler.load()

    def run(self) -> NoReturn:
        try:
            while True:
                self._turn()
        finally:
            if sequence := self._scheduler.in_hand:  # it is in no step yet
                self._record.set_requests([(sequence.request.id, sequence.num_generated)])

    def _turn(self) -> None:
        self._receive()
        is_overlapped = self._runner.num_in_flight  # by the step before, which only a GPU leaves running
        if plan := self._scheduler.schedule():
            self._submit(plan)
        if is_overlapped:
            self._collect()
        if plan:
            self._sample()
            if self._runner.is_done():
                self._collect()
        elif not is_overlapped:
            if (load := self._scheduler.load()) != self._reported_load:
                self._send(Outputs([], load))
            self._record.set_requests([])
            self._sleep_until(zmq.POLLIN)

    def _receive(self) -> None:
        deadline = time.monotonic() + RECEIVE_S
        while int(self._api.get(zmq.EVENTS)) & _POLLIN and time.monotonic() < deadline:
            for command in self._decoder.decode(self._api.recv()):
                if isinstance(command, Request):
                    self._scheduler.add(command)
                elif isinstance(command, Abort):
                    self._scheduler.finish(command.request_id)
                else:
                    self._scheduler.set_mask(command)

    def _submit(self, plan: StepPlan) -> None:
        self._step = plan.step
        self._planned_at.append(time.monotonic())
        self._record.set_step(plan.step, open=True)
        self._record.set_requests(self._scheduler.requests_in_flight())
        self._followers.send(plan)
        self._runner.submit(plan)

    def _sample(self) -> None:
        """Masks have until the forward pass ends. A later one is used in a later step, and delays nobody."""
        self._receive()
        while self._scheduler.expects_masks() and not self._runner.is_done():
            self._api.poll(1)
            self._receive()
        plan = self._scheduler.plan_sampling()
        self._record.set_requests(self._scheduler.requests_in_flight())
        self._runner.sample(plan)

    def _collect(self) -> None:
        outputs = self._scheduler.update(self._runner.collect())
        self._send(replace(outputs, started_at=self._planned_at.popleft()))

    def _send(self, outputs: Outputs) -> None:
        self._reported_load = self._scheduler.load()
        payload = self._encoder.encode(outputs)
        try:
            self._api.send(payload, zmq.NOBLOCK)
        except zmq.Again:
            self._sleep_until(zmq.POLLOUT)  # the API process is behind, which is no stall of the ranks
            self._api.send(payload)

    def _sleep_until(self, event: int) -> None:
        self._record.set_step(self._step, open=False)
        self._api.poll(None, event)
        self._record.set_step(self._step, open=True)


def follow(runner: Runner, leader: PlanReceiver, record: RankRecord) -> NoReturn:
    step = 0
    while True:
        while runner.num_in_flight and runner.is_done():
            runner.collect()
        record.set_step(step, open=runner.num_in_flight > 0)
        # Waiting for the device instead would make it late for the plan that should be queued behind.
        if leader.wait(timeout_ms=1 if runner.num_in_flight else None):
            plan = leader.receive()
            step = plan.step
            record.set_step(step, open=True)
            runner.submit(plan)
