import asyncio
import itertools
import numbers
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from oarlock.llm.background import Background
from oarlock.llm.outputs import RequestOutput, request_output
from oarlock.llm.params import SamplingParams, plain
from oarlock.llm.prompts import PromptType, chat_order, completion_order
from oarlock.llm.settings import read_settings
from oarlock.server.admission.admission import Admission
from oarlock.server.admission.order import Order
from oarlock.server.errors import ApiError, BadRequest
from oarlock.server.pacing import paced

Item = TypeVar("Item")
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model on a group of ranks. Keyword arguments are the flags of `oarlock serve`, with underscores.

    Bad input raises ValueError and leaves the model usable. The ranks end on `close`, when the object is
    dropped, or with this process.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine, server, recovery, member = read_settings(settings | {"model": model})
        self._background = Background(self._engine, server, recovery, member)
        self._finalizer = weakref.finalize(self, self._background.close)
        self._request_ids = itertools.count()
        try:
            if not (ready := self._background.wait_for_model()):
                raise SystemExit(0)  # this member's ranks have served the leader, which ran the script
        except BaseException:
            self.close()
            raise
        self._model = ready

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. No prompt runs unless all are valid."""
        _refuse_lora(lora_request)
        batch = [prompts] if isinstance(prompts, str | Mapping) else _as_list(prompts, "prompts")
        if batch and isinstance(batch[0], numbers.Integral):
            batch = [batch]
        priorities = _for_each(batch, plain({"priority": priority})["priority"], "priority")
        extras = [{"priority": value} for value in priorities]
        return self._run(completion_order, batch, sampling_params, extras, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list."""
        _refuse_lora(lora_request)
        if chat_template_content_format != "auto":
            raise BadRequest("`chat_template_content_format` must be auto.", "chat_template_content_format")
        batch = _as_list(messages, "messages")
        if not all(isinstance(item, list | tuple) for item in batch):
            batch = [batch]
        extra = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        return self._run(chat_order, batch, sampling_params, [plain(extra)] * len(batch), use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json."""
        defaults = self._model.admission.defaults
        return SamplingParams(
            **defaults.sampling, max_tokens=defaults.max_tokens or SamplingParams.max_tokens
        )

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as transformers gives it."""
        from transformers import AutoTokenizer  # takes seconds, and nothing else here needs it

        return AutoTokenizer.from_pretrained(self._background.state.tokenizer, trust_remote_code=False)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        admit: Callable[[Admission, Any, dict[str, Any]], Awaitable[Order]],
        batch: list[Any],
        sampling_params: Params,
        extras: list[dict[str, Any]],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        all_params = _for_each(batch, given, "sampling_params")
        if not all(isinstance(params, SamplingParams) for params in all_params):
            raise BadRequest(
                "`sampling_params` must be a SamplingParams or a list of them.", "sampling_params"
            )
        checked = {id(params): params.fields() for params in {id(p): p for p in all_params}.values()}
        model = self._model

        async def finish(
            order: Order, params: SamplingParams, id: int, turns: asyncio.Semaphore
        ) -> RequestOutput:
            async with turns, model.run(order, time.monotonic(), streams=False) as job:
                pieces = await model.journal.take(job)
            progress.update()
            return request_output(str(id), job, pieces, model.tokenizer, params.detokenize)

        async def run_all() -> list[RequestOutput]:
            orders = [
                await admit(model.admission, item, checked[id(params)] | extra)
                async for item, params, extra in paced(zip(batch, all_params, extras, strict=True))
            ]
            # Enough to keep the batch full. Priorities can order only what the scheduler has.
            is_fcfs = self._engine.scheduling_policy == "fcfs"
            turns = asyncio.Semaphore(2 * self._engine.max_num_seqs if is_fcfs else len(orders))
            work = zip(orders, all_params, self._request_ids, strict=False)
            tasks = [asyncio.ensure_future(finish(*arguments, turns)) for arguments in work]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        with tqdm(total=len(batch), desc="Processed prompts", disable=not use_tqdm) as progress:
            try:
                return self._background.call(run_all())
            except ApiError as error:
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                raise kind(error.message) from None


def _as_list(given: object, name: str) -> list[Any]:
    if isinstance(given, bytes | bytearray) or not isinstance(given, Iterable):
        raise BadRequest(f"`{name}` cannot be of type {type(given).__name__}.", name)
    return list(given)


def _for_each(batch: list[Any], given: Item | Sequence[Item], name: str) -> list[Item]:
    if not isinstance(given, Sequence):
        return [given] * len(batch)
    if len(given) != len(batch):
        raise BadRequest(f"`{name}` has {len(given)} items for {len(batch)} prompts.", name)
    return list(given)


def _refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise BadRequest("`lora_request` is not implemented: merge the adapter into the checkpoint.")
