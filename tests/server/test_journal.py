"""The journal, with the test as rank 0 at the other end of a real socket."""

import asyncio
import itertools

import pytest
import tokenizers
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from oarlock.config.server import ServerConfig
from oarlock.messages.launch import GroupState
from oarlock.messages.requests import Abort, Command, Load, Output, Outputs, Request, Sampling
from oarlock.server.admission.order import Order, Prompt
from oarlock.server.errors import ApiError, TooLarge, Unavailable
from oarlock.server.journal.job import Job
from oarlock.server.journal.journal import Journal
from oarlock.server.metrics import Metrics
from oarlock.server.text.stream import TextOptions
from oarlock.server.text.tokenizer import Tokenizer, TokenizerSource

DIGITS = tokenizers.Tokenizer(tokenizers.models.BPE({str(digit): digit for digit in range(10)}, []))
DIGITS.decoder = tokenizers.decoders.Fuse()
TOKENIZER = Tokenizer(TokenizerSource(DIGITS.to_str(), {}, {}))
_numbers = itertools.count()


def value(series):
    return series.family.collect()[0].samples[0].value


class Group:
    """Ranks that count: a request's nth token is n, modulo ten."""

    def __init__(self, recovery_timeout_s=600, **limits):
        self.metrics = Metrics("model", 100, 10, {})
        self.journal = Journal(ServerConfig(**limits), self.metrics, self._connect, recovery_timeout_s, 4)
        self.epoch, self.socket, self.running = 0, None, {}
        self.recover()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.journal.shut("")
        self.socket.close(0)

    def _connect(self, state):
        ours, self.socket = (zmq.Context.instance().socket(zmq.PAIR) for _ in range(2))
        self.socket.bind(state.core_address)
        ours.linger = 0
        ours.connect(state.core_address)
        return ours

    def lose(self, **verdicts):
        self.epoch, self.running = self.epoch + 1, {}
        self.journal.follow(GroupState(epoch=self.epoch, phase="Recovering", **verdicts))
        self.socket.close(0)

    def recover(self, **verdicts):
        address = f"inproc://core-{next(_numbers)}"
        self.journal.follow(GroupState(epoch=self.epoch, phase="Ready", core_address=address, **verdicts))

    def open(self, max_tokens=5, n=1, streams=False, stop=(), prompt=(1,)):
        sampling = Sampling(max_tokens=max_tokens)
        order = Order(
            prompts=[Prompt(list(prompt))],
            requests=[Request(id=next(_numbers), prompt=list(prompt), sampling=sampling) for _ in range(n)],
            text_options=TextOptions(stop=list(stop)),
            constraint=None,
            named_stop_ids=frozenset(),
        )
        job = Job(order, TOKENIZER, 0.0, streams)
        self.journal.reserve(job)
        self.journal.start(job)
        return job

    def read_commands(self):
        while self.socket.poll(0):
            for command in msgpack.decode(self.socket.recv(), type=list[Command]):
                if isinstance(command, Abort):
                    self.running.pop(command.request_id, None)
                else:
                    assert command.id not in self.running
                    self.running[command.id] = command

    async def step(self, count=1):
        for _ in range(count):
            self.read_commands()
            outputs = []
            for id, request in list(self.running.items()):
                request.generated.append(len(request.generated) % 10)
                is_last = len(request.generated) == request.sampling.max_tokens
                outputs.append(Output(id, request.generated[-1], "length" if is_last else None))
                if is_last:
                    del self.running[id]
            num_steps = value(self.metrics.preemptions)
            self.socket.send(msgpack.encode(Outputs(outputs, Load(num_preemptions=1))))
            while value(self.metrics.preemptions) == num_steps:  # noqa: ASYNC110
                await asyncio.sleep(0)

    async def text(self, job):
        return "".join(piece.text for piece in await self.journal.take(job))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["open", "open with stop", "step", "step", "leave", "restart"]), max_size=30))
def test_no_order_of_events_changes_a_text_or_leaves_anything_held(events):
    async def run():
        with Group() as group:
            jobs = []
            for event in events:
                if event.startswith("open"):
                    jobs.append(
                        group.open(
                            n=1 + len(jobs) % 6, streams=len(jobs) % 2, stop=["23"] if "stop" in event else []
                        )
                    )
                elif event == "leave" and jobs:
                    group.journal.release(jobs.pop(len(jobs) // 2))
                elif event == "restart":
                    group.lose()
                    jobs.append(group.open())
                    group.recover()
                elif event == "step":
                    await group.step()
            await group.step(15)
            for job in jobs:
                pieces = await group.journal.take(job)
                texts = {"".join(p.text for p in pieces if p.index == c.index) for c in job.choices}
                assert texts == {"01" if job.order.text_options.stop else "01234"}
                group.journal.release(job)
            group.read_commands()
            group.journal.update_gauges()
            assert (group.running, value(group.metrics.waiting), value(group.metrics.journal_bytes)) == (
                {},
                0,
                0,
            )

    asyncio.run(run())


def in_a_loop(test):
    return lambda: asyncio.run(test())


@in_a_loop
async def test_a_suspect_goes_alone_and_a_condemned_request_fails_alone():
    with Group() as group:
        suspect, condemned = group.open(), group.open()
        await group.step(2)
        group.lose(condemned=[condemned.choices[0].request.id])
        group.recover(alone=[suspect.choices[0].request.id])
        group.read_commands()
        assert [(request.generated, request.alone) for request in group.running.values()] == [([0, 1], True)]
        with pytest.raises(ApiError, match="even when alone") as error:
            await group.text(condemned)
        assert error.value.status == 500


@in_a_loop
async def test_requests_wait_for_a_recovery_only_so_long():
    with Group(recovery_timeout_s=0.01) as group:
        job = group.open(streams=True)
        await group.step(2)
        group.lose()
        assert await group.text(job) == "01"
        with pytest.raises(Unavailable, match="not recovered"):
            await group.text(job)
        with pytest.raises(Unavailable, match="not recovered"):
            group.open()
        group.recover()
        job = group.open()
        await group.step(5)
        assert await group.text(job) == "01234"


@in_a_loop
async def test_the_journal_is_bounded_in_bytes_when_a_client_stops_reading():
    with Group(max_journal_bytes=40_000) as group:
        with pytest.raises(TooLarge):
            group.open(prompt=[1] * 1000)
        stalled, reader = group.open(200, streams=True), group.open(200, streams=True)
        text, was_full = "", False
        for _ in range(200):
            await group.step()
            text += await group.text(reader)
            group.journal.update_gauges()
            assert value(group.metrics.journal_bytes) <= 40_000
            if value(group.metrics.journal_bytes) > 30_000:
                was_full = True
                with pytest.raises(Unavailable):
                    group.open()
        assert was_full and text == "0123456789" * 20
        with pytest.raises(Unavailable, match="held the most memory"):
            await group.text(stalled)


@in_a_loop
async def test_prompts_count_as_queued_until_their_first_token():
    with Group(max_num_queued_tokens=10) as group:
        group.open(prompt=[1] * 8)
        with pytest.raises(Unavailable, match="max-num-queued-tokens"):
            group.open(prompt=[1] * 3)
        await group.step()
        group.journal.release(group.open(prompt=[1] * 10))
        assert group.open(prompt=[1] * 10)


@in_a_loop
async def test_a_request_with_more_choices_than_seats_leaves_seats_for_others():
    with Group() as group:
        job = group.open(max_tokens=2, n=9)
        for _ in range(10):
            group.read_commands()
            assert 1 <= len(group.running) <= 2
            await group.step()
        assert sorted(await group.text(job)) == sorted("01" * 9)


@in_a_loop
async def test_no_request_is_lost_while_rank_0_reads_nothing():
    with Group() as group:
        for _ in range(3000):
            group.open()
        while len(group.running) < 3000 and group.socket.poll(10_000):
            group.read_commands()
        assert len(group.running) == 3000


@in_a_loop
async def test_the_wait_is_bounded_in_a_journal_that_begins_during_a_recovery():
    with Group() as group:
        group.journal.shut("")
        group.journal = Journal(ServerConfig(), group.metrics, None, 0.01, 4)
        group.lose()
        with pytest.raises(Unavailable, match="not recovered"):
            await group.text(group.open())
