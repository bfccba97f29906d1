"""Made-up steps, which every rank runs alike before the first request."""

from oarlock.messages.requests import Request, Sampling
from oarlock.messages.steps import Chunk, SamplePlan, StepPlan
from oarlock.runner.runner import Runner

# Takes each branch of the sampler, so that none is first loaded, or first needs memory, under a request.
EVERY_RULE = Sampling(
    max_tokens=2,
    temperature=1,
    top_p=0.9,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    logit_bias={0: 1},
    allowed_token_ids=[0],
    logprobs=1,
)


def warm_up(runner: Runner, max_model_len: int) -> None:
    """A prefill and a decode."""
    length = max(1, min(2, runner.token_budget, max_model_len - 1))
    _prefill(runner, [length], block_size=length)
    _run(runner, StepPlan(0, [], {}, [Chunk(0, length, 1, [], samples=True)]))
    _run(runner, StepPlan(0, [0], {}, []))


def run_small_steps(runner: Runner, max_model_len: int, block_size: int) -> None:
    """A GPU has kernels for each small number of rows. None may be compiled under a request."""
    for length in sorted({min(n, runner.token_budget, max_model_len) for n in (1, 3, 18, 34)}):
        _prefill(runner, [length], block_size, Sampling(max_tokens=1, prompt_logprobs=0))
        _run(runner, StepPlan(0, [0], {}, []))


def run_largest_step(runner: Runner, max_model_len: int, block_size: int) -> None:
    length = min(max_model_len, runner.token_budget // runner.max_decodes)
    _prefill(runner, [length] * runner.max_decodes, block_size)
    _run(runner, StepPlan(0, list(range(runner.max_decodes)), {}, []))


def _prefill(runner: Runner, lengths: list[int], block_size: int, sampling: Sampling = EVERY_RULE) -> None:
    seated = {seat: Request(id=0, prompt=[0] * n, sampling=sampling) for seat, n in enumerate(lengths)}
    chunks = [Chunk(seat, 0, n, [0] * -(-n // block_size), samples=True) for seat, n in enumerate(lengths)]
    _run(runner, StepPlan(0, [], seated, chunks))


def _run(runner: Runner, plan: StepPlan) -> None:
    runner.submit(plan)
    runner.sample(SamplePlan(plan.chunks[::-1]))  # out of order, which takes the memory that late masks do
    runner.collect()
