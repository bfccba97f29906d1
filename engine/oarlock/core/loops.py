"""What a rank does once it is ready. An idle rank sleeps on a socket, never in a collective."""

import math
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
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler

MASK_GRACE_S = 0.003  # the most that a grammar can delay other requests, once for each of its tokens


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
        submitted = self._submit()
        if self._runner.num_in_flight >= (self._runner.max_in_flight if submitted else 1):
            self._collect()
        elif not submitted:
            if (load := self._scheduler.load()) != self._reported_load:
                self._send(Outputs([], load))
            self._record.set_requests([])
            self._sleep_until(zmq.POLLIN)

    def _receive(self) -> None:
        deadline = time.monotonic() + MASK_GRACE_S
        while (left_s := deadline - time.monotonic()) > 0:  # nor may a flood of commands hold up a step
            if not self._api.poll(math.ceil(left_s * 1000) if self._scheduler.expects_masks() else 0):
                return
            for command in self._decoder.decode(self._api.recv()):
                if isinstance(command, Request):
                    self._scheduler.add(command)
                elif isinstance(command, Abort):
                    self._scheduler.finish(command.request_id)
                else:
                    self._scheduler.set_mask(command)

    def _submit(self) -> bool:
        plan = self._scheduler.schedule()
        if plan is None:
            return False
        self._step = plan.step
        self._planned_at.append(time.monotonic())
        self._record.set_step(plan.step, open=True)
        self._record.set_requests(self._scheduler.requests_in_flight())
        self._followers.send(plan)
        self._runner.submit(plan)
        return True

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
        while runner.num_in_flight and runner.can_collect():
            runner.collect()
        record.set_step(step, open=runner.num_in_flight > 0)
        # Waiting for the device instead would make it late for the plan that should be queued behind.
        if leader.wait(timeout_ms=1 if runner.num_in_flight else None):
            plan = leader.receive()
            step = plan.step
            record.set_step(step, open=True)
            runner.submit(plan)
