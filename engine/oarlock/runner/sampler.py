"""Applies each request's own rules to its own row of logits, and draws a token. Only rank 0 samples."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock.messages.requests import Request, Sampling
from oarlock.messages.steps import Chunk, SamplePlan
from oarlock.runner.logprobs import Scores
from oarlock.runner.transfer import upload
from oarlock_kernels.ops import Draws, Kernels

IN_PROMPT, GENERATED = 1, 2  # what each adds to a token's tally


@dataclass(slots=True)
class Rules:
    sampling: Sampling
    is_penalized: bool
    bias_ids: NDArray[np.int64]
    bias_values: NDArray[np.float32]
    allowed: NDArray[np.uint8] | None  # bits, as in a Mask


class Sampler:
    def __init__(self, kernels: Kernels, num_seats: int, vocab_size: int) -> None:
        self._kernels = kernels
        self._device = kernels.device
        self._vocab_size = vocab_size
        self.rules: dict[int, Rules] = {}
        self._last_draws: tuple[list[int], list[Tensor]] = [], []  # seats, and their unchanging columns
        # On the device, because a step is planned before the host has seen the last token.
        self._tallies = torch.empty(num_seats, vocab_size, dtype=torch.int32, device=self._device)
        self._offered: tuple[list[int], Tensor | None] = [], None
        self._kept_logits = torch.empty(num_seats, vocab_size, device=self._device)

    def seat(self, index: int, request: Request) -> None:
        sampling, allowed = request.sampling, None
        self._last_draws = [], []
        if is_penalized := _penalties(sampling) != (1, 0, 0):
            tally = GENERATED * np.bincount(np.array(request.generated, np.int64), minlength=self._vocab_size)
            is_token = np.ones(len(request.prompt), bool)
            for span in request.spans:
                is_token[span.start : span.start + span.length] = False
            tally[np.array(request.prompt)[is_token]] |= IN_PROMPT
            self._tallies[index] = upload(tally, np.int32, self._device)
        if sampling.allowed_token_ids is not None:
            is_allowed = np.zeros(self._vocab_size, bool)
            is_allowed[sampling.allowed_token_ids] = True
            allowed = np.packbits(is_allowed, bitorder="little")
        bias_ids = np.fromiter(sampling.logit_bias, np.int64)
        bias_values = np.fromiter(sampling.logit_bias.values(), np.float32)
        self.rules[index] = Rules(sampling, is_penalized, bias_ids, bias_values, allowed)

    def offer(self, seats: list[int], logits: Tensor) -> None:
        self._offered = seats, logits

    def take(self, seats: list[int]) -> Tensor | None:
        """The last logits offered for these seats. Others are copied, as the next step overwrites them."""
        (offered_seats, logits), self._offered = self._offered, ([], None)
        if seats == offered_seats:
            return logits
        if logits is not None:
            self._kept_logits.index_copy_(0, self._index(offered_seats), logits)
        return self._kept_logits.index_select(0, self._index(seats)) if seats else None

    def sample(self, logits: Tensor, plan: SamplePlan) -> tuple[Tensor, list[tuple[list[int], Scores]]]:
        """A token for each chunk, and the logprobs of the seats that asked for them."""
        seats = [chunk.seat for chunk in plan.chunks]
        rules = [self.rules[seat] for seat in seats]
        rows_by_num_top = defaultdict(list)
        for row, rule in enumerate(rules):
            if rule.sampling.logprobs is not None:
                rows_by_num_top[rule.sampling.logprobs].append(row)
        scored = []
        for num_top, rows in rows_by_num_top.items():
            index = self._index(rows)
            scored.append(([seats[row] for row in rows], index, logits.index_select(0, index), num_top))

        logits = self._add_biases(logits, seats, plan.banned)
        penalized = [row for row, rule in enumerate(rules) if rule.is_penalized]
        if penalized:
            rows_index, seats_index = self._index(penalized), self._index([seats[row] for row in penalized])
            self._penalize(logits, rows_index, seats_index, [rules[row].sampling for row in penalized])
        self._apply_masks(logits, seats, plan.masks)
        tokens = self._kernels.sample(logits, self._draws(seats, plan.chunks))
        if penalized:
            cells = seats_index * self._vocab_size + tokens[rows_index].clamp(min=0)
            self._tallies.view(-1).index_add_(0, cells, torch.full_like(cells, GENERATED, dtype=torch.int32))
        return tokens, [(owners, Scores(raw, tokens[index], k)) for owners, index, raw, k in scored]

    def _add_biases(self, logits: Tensor, seats: list[int], banned: dict[int, list[int]]) -> Tensor:
        cells, values = [], []
        for row, seat in enumerate(seats):
            rule = self.rules[seat]
            if len(rule.bias_ids):
                cells.append(row * self._vocab_size + rule.bias_ids)
                values.append(rule.bias_values)
            if seat in banned:
                cells.append(row * self._vocab_size + np.array(banned[seat]))
                values.append(np.full(len(banned[seat]), -np.inf, np.float32))
        if cells:
            logits = logits.contiguous()
            added = upload(np.concatenate(values), np.float32, self._device)
            logits.view(-1).index_add_(0, upload(np.concatenate(cells), np.int64, self._device), added)
        return logits

    def _penalize(self, logits: Tensor, rows: Tensor, seats: Tensor, samplings: list[Sampling]) -> None:
        penalties = upload([_penalties(sampling) for sampling in samplings], np.float32, self._device)
        repetition, presence, frequency = penalties.T[:, :, None]
        tallies, x = self._tallies.index_select(0, seats), logits.index_select(0, rows)
        if any(sampling.repetition_penalty != 1 for sampling in samplings):
            x = torch.where(tallies > 0, torch.where(x > 0, x / repetition, x * repetition), x)
        if any(sampling.presence_penalty or sampling.frequency_penalty for sampling in samplings):
            counts = (tallies >> 1).float()
            x -= counts * frequency
            x -= counts.clamp_(max=1).mul_(presence)
        logits.index_copy_(0, rows, x)

    def _apply_masks(self, logits: Tensor, seats: list[int], masks: dict[int, bytes]) -> None:
        rows = [r for r, seat in enumerate(seats) if seat in masks or self.rules[seat].allowed is not None]
        if not rows:
            return
        packed = np.full((len(rows), -(-self._vocab_size // 8)), 255, np.uint8)
        for bits, row in zip(packed, rows, strict=True):
            if (allowed := self.rules[seats[row]].allowed) is not None:
                bits &= allowed
            if (mask := masks.get(seats[row])) is not None:
                bits &= np.frombuffer(mask.ljust(len(bits), b"\0"), np.uint8, len(bits))
        self._kernels.keep_allowed(
            logits, upload(rows, np.int32, self._device), upload(packed, np.uint8, self._device)
        )

    def _draws(self, seats: list[int], chunks: list[Chunk]) -> Draws:
        if seats != self._last_draws[0]:
            samplings = [self.rules[seat].sampling for seat in seats]
            self._last_draws = (
                seats,
                [
                    upload([sampling.temperature for sampling in samplings], np.float32, self._device),
                    upload([sampling.min_p for sampling in samplings], np.float32, self._device),
                    upload([sampling.top_k for sampling in samplings], np.int32, self._device),
                    upload([sampling.top_p for sampling in samplings], np.float32, self._device),
                    upload([sampling.seed for sampling in samplings], np.int64, self._device),
                ],
            )
        temperature, min_p, top_k, top_p, seeds = self._last_draws[1]
        positions = upload([chunk.start + chunk.length for chunk in chunks], np.int32, self._device)
        return Draws(temperature, min_p, top_k, top_p, seeds, positions)

    def _index(self, values: list[int]) -> Tensor:
        return upload(values, np.int64, self._device)


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
