"""Real ranks, scheduler and runners, with the test in the place of the supervisor and the API process."""

import contextlib
import multiprocessing
import os
import random
import secrets
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import zmq
from msgspec import msgpack

from oarlock.config.checkpoint import fetch
from oarlock.config.errors import StartError
from oarlock.group import sockets
from oarlock.group.record import RankRecord
from oarlock.messages.launch import RankLaunch
from oarlock.messages.requests import Load, Mask, Outputs, Request, Sampling

TIMEOUT_S = 280

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["oarlock.core.rank", "oarlock.models.vision", "oarlock.models.fallback"])


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    num_cached: int = 0
    finish: str | None = None


class Ranks:
    """`with Ranks(config) as ranks: ranks.generate(requests)`. Raises here what a rank raised."""

    def __init__(self, config, lagging=False):
        """`lagging` makes a CPU's steps seem to run on after they are submitted, as a GPU's do."""
        self.load = Load()
        self.num_preemptions = 0
        self._processes, self._pipes = [], []
        name, secret = f"ipc://@oarlock-test-{secrets.token_hex(8)}", secrets.token_hex(16)
        self._socket = sockets.connect(zmq.PAIR, f"{name}-core", secret)
        try:
            for rank in range(config.tensor_parallel_size):
                launch = dict(
                    config=config,
                    checkpoint=str(fetch(config).folder),
                    epoch=1,
                    rank=rank,
                    secret=secret,
                    plan_address=f"{name}-plans",
                    local_address="127.0.0.1",
                    core_address=f"{name}-core",
                    capacity=None,
                )
                ours, theirs = forks.Pipe(duplex=False)
                arguments = launch, dict(os.environ), theirs, lagging
                process = forks.Process(target=_run, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
            starting = list(self._pipes)
            while starting:
                pipes = wait(starting, TIMEOUT_S)
                assert pipes, "a rank did not start"
                self.ready = _read(pipes[0])
                starting.remove(pipes[0])
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._socket.close()

    def send(self, commands):
        self._socket.send(msgpack.encode(commands))

    def receive(self):
        """The next `Outputs`."""
        events = dict(zmq.zmq_poll([(self._socket, zmq.POLLIN), *self._pipe_polls()], TIMEOUT_S * 1000))
        for pipe in self._pipes:
            if pipe.fileno() in events:
                _read(pipe)
        assert events, "the ranks are silent"
        outputs = msgpack.decode(self._socket.recv(), type=Outputs)
        self.load = outputs.load
        self.num_preemptions += outputs.load.num_preemptions
        return outputs

    def generate(self, requests):
        """An `Answer` for each request, all sent at once. Their ids must differ."""
        answers = {request.id: Answer() for request in requests}
        self.send(requests)
        while not all(answer.finish for answer in answers.values()):
            outputs = self.receive()
            for request_id in outputs.started.keys() & answers.keys():
                answers[request_id].num_cached = outputs.started[request_id]
            for output in outputs.outputs:
                if answer := answers.get(output.request_id):
                    answer.tokens += [] if output.token is None else [output.token]
                    answer.logprobs += [output.logprobs] if output.logprobs else []
                    if output.prompt_logprobs is not None:
                        answer.prompt_logprobs = output.prompt_logprobs
                    answer.finish = output.finish
        return list(answers.values())

    def _pipe_polls(self):
        return [(pipe.fileno(), zmq.POLLIN) for pipe in self._pipes]


def generate(config, requests):
    with Ranks(config) as ranks:
        return ranks.generate(requests)


def assert_late_masks_change_nothing(ranks, prompt):
    """Another request runs from start to end before each mask, which allows every token."""
    sampling = Sampling(max_tokens=5, temperature=1.0, seed=3, repetition_penalty=1.3)
    [plain] = ranks.generate([Request(id=0, prompt=prompt, sampling=sampling)])
    ranks.send([Request(id=1, prompt=prompt, sampling=sampling, constrained=True)])
    for position, token in enumerate(plain.tokens):
        ranks.generate([Request(id=2 + position, prompt=prompt[:7], sampling=sampling)])
        ranks.send([Mask(1, position, b"\xff" * ranks.ready.capacity.vocab_size)])
        while not (outputs := ranks.receive().outputs):
            pass
        assert [(output.request_id, output.token) for output in outputs] == [(1, token)]


def _read(pipe):
    message = pipe.recv()
    if isinstance(message, Exception):
        raise message
    return message


def _run(launch, environment, pipe, lagging):
    from oarlock.core.rank import run_rank
    from oarlock.runner.runner import Runner

    if lagging:
        chance = random.Random(0)
        Runner.is_done = lambda _: chance.random() < 0.2
    os.environ.update(environment)
    shard_path = f"/proc/self/fd/{os.memfd_create('shard')}"
    try:
        run_rank(RankLaunch(**launch, shard_path=shard_path), RankRecord.create(), pipe.send)
    except Exception as error:
        with contextlib.suppress(BrokenPipeError):
            pipe.send(error if isinstance(error, StartError) else RuntimeError(traceback.format_exc()))
