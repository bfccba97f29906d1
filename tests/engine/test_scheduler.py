"""The scheduler against a runner that has no model, but whose answers are wrong if any block is."""

import zlib
from collections import deque
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from oarlock.messages.requests import Logprobs, Mask, Request, Sampling, Span
from oarlock.messages.steps import StepResult
from oarlock.scheduler.ledger import Ledger
from oarlock.scheduler.scheduler import Scheduler

BLOCK = 4
VOCAB = 5


def absorb(state, request, position, token):
    """Stands for a position's KV: it depends on every input so far."""
    spans = [s.digest for s in request.spans if s.start <= position < s.start + s.length]
    return zlib.crc32(repr((state, request.cache_salt, token, spans)).encode())


def pick(state, banned):
    return next((t % VOCAB for t in range(state, state + VOCAB) if t % VOCAB not in banned), -1)


def solo_answer(request):
    sampling, state, answer = request.sampling, 0, []
    for position, token in enumerate(request.prompt):
        state = absorb(state, request, position, token)
    while len(answer) < sampling.max_tokens and not (answer and answer[-1] in sampling.stop_token_ids):
        banned = [w[-1] for w in sampling.bad_words if len(w) == 1 or answer[1 - len(w) :] == w[:-1]]
        banned += sampling.stop_token_ids * (len(answer) < sampling.min_tokens)
        banned += [len(answer) % VOCAB] * request.constrained
        if (token := pick(state, banned)) < 0:
            break
        state = absorb(state, request, len(request.prompt) + len(answer), token)
        answer.append(token)
    return answer


class Engine:
    def __init__(self, num_blocks=64, num_seats=4, budget=16, depth=1, by_priority=False):
        self.settings = num_blocks, num_seats, budget, by_priority
        self.depth = depth
        self.open, self.answers, self.cached, self.scored = {}, {}, {}, {}
        self.plans, self.num_preemptions = [], 0
        self.restart()

    def restart(self, alone=()):
        num_blocks, num_seats, budget, by_priority = self.settings
        self.scheduler = Scheduler(Ledger(num_blocks, BLOCK, num_seats, True), budget, by_priority)
        self.seats, self.memory, self.logits, self.results = {}, {}, {}, deque()
        for request in self.open.values():
            self.scheduler.add(
                replace(request, generated=self.answers[request.id][:], alone=request.id in alone)
            )

    def add(self, request):
        self.open[request.id], self.answers[request.id] = request, []
        self.scheduler.add(request)

    def abort(self, request_id):
        self.open.pop(request_id, None)
        self.scheduler.finish(request_id)

    def send_masks(self):
        for request in self.open.values():
            if request.constrained:
                count = len(self.answers[request.id])
                self.scheduler.set_mask(Mask(request.id, count, bytes([count % VOCAB])))

    def step(self, meanwhile=lambda: None):
        is_overlapped = bool(self.results)
        if plan := self.scheduler.schedule():
            self.results.append(self.execute(plan))
        if is_overlapped:
            self.collect()
        meanwhile()
        if plan:
            self.sample(self.scheduler.plan_sampling())
            if self.depth == 1:
                self.collect()
        self.scheduler.check()
        return is_overlapped or bool(plan)

    def collect(self):
        outputs = self.scheduler.update(self.results.popleft())
        self.num_preemptions += outputs.load.num_preemptions
        self.cached |= outputs.started
        for output in outputs.outputs:
            assert output.request_id in self.open
            self.answers[output.request_id] += [] if output.token is None else [output.token]
            if output.prompt_logprobs is not None:
                self.scored[output.request_id] = [entry.rank for entry in output.prompt_logprobs]
            if output.finish:
                del self.open[output.request_id]

    def run(self, *requests):
        for request in requests:
            self.add(request)
        for _ in range(5000):
            if not self.step(self.send_masks) and not self.open:
                return
        raise AssertionError("requests are stuck")

    def execute(self, plan):
        assert sum(chunk.length for chunk in plan.chunks) <= self.settings[2]
        for seat in plan.released:
            del self.seats[seat]
            self.logits.pop(seat, None)
        for seat, request in plan.seated.items():
            assert seat not in self.seats
            assert seat in [chunk.seat for chunk in plan.chunks], "a failure would be blamed on the others"
            self.seats[seat] = request, request.prompt + request.generated, []
        self.plans.append([self.seats[chunk.seat][0].id for chunk in plan.chunks])
        result = StepResult({}, {}, {})
        for chunk in plan.chunks:
            request, tokens, blocks = self.seats[chunk.seat]
            blocks += chunk.new_blocks
            state = 0
            for position in range(chunk.start + chunk.length):
                slot = blocks[position // BLOCK], position % BLOCK
                state = absorb(state, request, position, tokens[position])
                if position < chunk.start:
                    assert self.memory[slot] == state
                self.memory[slot] = state
            if request.sampling.prompt_logprobs is not None and not request.generated:
                scored = range(chunk.start + 1, min(chunk.start + chunk.length + 1, len(request.prompt)))
                result.prompt_logprobs[chunk.seat] = [Logprobs(0, n, [], []) for n in scored]
            if chunk.samples:
                assert chunk.start + chunk.length == len(tokens)
                self.logits[chunk.seat] = state
        return result

    def sample(self, plan):
        blamed = dict(self.scheduler.requests_in_flight())
        for chunk in plan.chunks:
            request, tokens, _ = self.seats[chunk.seat]
            assert request.id in blamed and chunk.start + chunk.length == len(tokens)
            banned = [*plan.banned.get(chunk.seat, []), *plan.masks.get(chunk.seat, b"")]
            tokens.append(pick(self.logits.pop(chunk.seat), banned))
            self.results[-1].tokens[chunk.seat] = tokens[-1]


def make(request_id, prompt, max_tokens=4, **fields):
    return Request(id=request_id, prompt=list(prompt), sampling=Sampling(max_tokens=max_tokens), **fields)


tokens = st.integers(0, VOCAB - 1)
requests = st.builds(
    Request,
    id=st.just(0),
    prompt=st.builds(lambda n, rest: [1] * n + rest, st.integers(1, 12), st.lists(tokens, max_size=4)),
    sampling=st.builds(
        Sampling,
        max_tokens=st.integers(0, 16),
        min_tokens=st.integers(0, 3),
        stop_token_ids=st.sampled_from([[], [], [3]]),
        bad_words=st.sampled_from([[], [], [[0], [1, 2]], [[0], [1], [2], [4]]]),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    ),
    spans=st.sampled_from([[], [], *([Span(start=0, length=1, digest=d, data=b"")] for d in (b"a", b"b"))]),
    cache_salt=st.sampled_from(["", "", "tenant"]),
    priority=st.integers(-1, 1),
    constrained=st.booleans(),
)
events = st.one_of(
    st.tuples(st.just("add"), st.lists(requests, min_size=1, max_size=4)),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.just("step without masks"), st.integers(1, 3)),
    st.tuples(st.sampled_from(["abort", "abort in a step"]), st.integers(0, 12)),
    st.tuples(st.just("restart"), st.sets(st.integers(0, 12))),
)


@settings(max_examples=400)
@given(
    st.builds(
        Engine,
        num_blocks=st.integers(8, 14),
        num_seats=st.integers(1, 5),
        budget=st.integers(1, 20),
        depth=st.integers(1, 2),
        by_priority=st.booleans(),
    ),
    st.lists(events, min_size=6, max_size=25),
)
def test_any_history_gives_solo_answers_and_a_balanced_ledger(engine, history):
    added, aborted = [], set()

    def abort(request_id):
        aborted.update({request_id} & engine.open.keys())
        engine.abort(request_id)

    for kind, value in history:
        if kind == "add":
            for request in value:
                added.append(replace(request, id=len(added)))
                engine.add(added[-1])
        elif kind == "abort":
            abort(value)
        elif kind == "abort in a step":
            engine.step(partial(abort, value))
        elif kind == "restart":
            engine.restart(alone=value)
        else:
            for _ in range(value):
                engine.step(engine.send_masks) if kind == "step" else engine.step()
    engine.run()
    for request in added:
        answer, expected = engine.answers[request.id], solo_answer(request)
        assert answer == (expected[: len(answer)] if request.id in aborted else expected)
        if request.sampling.prompt_logprobs is not None and answer:
            assert engine.scored[request.id] == list(range(1, len(request.prompt)))
    assert engine.scheduler.load().num_used_blocks == 0
    assert not engine.seats


def test_aborting_everything_frees_everything_without_a_step():
    engine = Engine()
    for request_id in range(6):
        engine.add(make(request_id, [request_id] * 3, max_tokens=50))
    engine.step()
    assert engine.scheduler.load().num_used_blocks == 4
    for request_id in [*range(6), 0]:
        engine.abort(request_id)
    load = engine.scheduler.load()
    assert (load.num_running, load.num_waiting, load.num_used_blocks) == (0, 0, 0)


def test_choices_that_arrive_together_share_their_prompt():
    engine = Engine(budget=64)
    engine.run(*(make(request_id, range(13)) for request_id in range(3)))
    assert engine.cached == {0: 0, 1: 12, 2: 12}
    assert engine.plans[0] == [0, 1, 2]


def test_an_earlier_answer_is_a_cached_prefix_but_not_under_another_salt():
    engine = Engine()
    engine.run(make(0, range(6), max_tokens=7))
    conversation = [*range(6), *engine.answers[0], 1]
    engine.run(make(1, conversation), make(2, conversation, cache_salt="other"))
    assert (engine.cached[1], engine.cached[2]) == (12, 0)


def test_a_request_as_long_as_the_pool_is_never_preempted():
    for length in range(1, 32):
        engine = Engine(num_blocks=8, budget=5, depth=2)
        engine.run(make(0, [1] * length, max_tokens=32 - length))
        assert (len(engine.answers[0]), engine.num_preemptions) == (32 - length, 0)


def test_a_full_pool_preempts_seldom():
    engine = Engine(num_blocks=128, budget=32)
    engine.run(*(make(request_id, [request_id] * 220, max_tokens=120) for request_id in range(3)))
    assert 1 <= engine.num_preemptions <= 3


def test_a_long_prefill_does_not_pause_a_stream():
    engine = Engine(budget=8)
    engine.run(make(0, [1], max_tokens=20), make(1, [2] * 70, max_tokens=1))
    assert all(0 in plan for plan in engine.plans[:20])


def test_a_late_mask_delays_only_its_own_request():
    engine = Engine()
    engine.add(make(0, [1], constrained=True))
    engine.add(make(1, [2]))
    while engine.step():
        pass
    assert (len(engine.answers[0]), len(engine.answers[1])) == (0, 4)
    engine.run()
    assert len(engine.answers[0]) == 4
    assert sum(0 in plan for plan in engine.plans) == 4, "recurrent state cannot take a token twice"


@pytest.mark.parametrize("depth", [1, 2])
def test_a_mask_that_comes_during_the_forward_pass_costs_no_step(depth):
    engine = Engine(depth=depth)
    engine.run(make(0, [1], constrained=True), make(1, [2]))
    assert engine.plans == [[0, 1]] * 4 + [[]]


def test_a_mask_serves_for_its_forced_tokens_though_a_shorter_one_follows_it():
    engine = Engine()
    engine.add(make(0, [1], max_tokens=9, constrained=True))
    for forced in ([7, 7, 7], [7]):
        engine.scheduler.set_mask(Mask(0, 0, b"", forced))
    while engine.step():
        pass
    assert len(engine.answers[0]) == 4


def test_a_suspect_with_a_late_mask_is_sampled_alone_and_holds_up_nobody():
    engine = Engine()
    engine.add(make(0, [1], constrained=True, alone=True))
    engine.add(make(1, [2], constrained=True))
    engine.add(make(2, [3]))
    while engine.step():
        pass
    assert len(engine.answers[2]) == 4
    engine.send_masks()
    engine.step()
    assert (len(engine.answers[0]), len(engine.answers[1])) == (1, 0)


def test_suspects_run_alone_for_a_prefill_and_a_decode():
    engine = Engine(depth=2)
    for request_id in range(3):
        engine.add(make(request_id, [request_id] * 2))
    engine.restart(alone={0, 1})
    engine.step()
    engine.scheduler.schedule()
    assert engine.scheduler.requests_in_flight() == [(0, 0)]
    engine.run()
    assert engine.plans[:5] == [[0], [0], [1], [1], [0, 1, 2]]


def test_a_suspects_steps_carry_no_other_request():
    engine = Engine(budget=4)
    engine.add(make(0, [0] * 12, alone=True))
    engine.add(make(1, [1], alone=True))
    for _ in range(3):
        engine.step()
        assert [request.id for request, *_ in engine.seats.values()] == [0]


def test_priority_orders_requests_only_under_that_policy():
    for by_priority, first in (False, 0), (True, 1):
        engine = Engine(num_seats=1, by_priority=by_priority)
        engine.run(make(0, [1], priority=5), make(1, [2], priority=-5))
        assert engine.plans[0] == [first]
