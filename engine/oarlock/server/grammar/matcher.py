"""llguidance, inside a helper. A helper follows the choices of one request at a time."""

import time
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct

from oarlock.messages.requests import Mask, only_token
from oarlock.server.errors import BadRequest
from oarlock.server.grammar.constraint import Constraint
from oarlock.server.grammar.translate import translate

MAX_ERROR_CHARS = 500
LOOK_AHEAD_S = 0.001
# The default budget for building a lexer refuses enums and choices of a size that users do send.
LIMITS = LLParserLimits(initial_lexer_fuel=20_000_000, max_items_in_row=20_000, verbose_errors=False)
# Sets of tokens that a mask can take whole. The short ones serve the end of a string with a `maxLength`.
SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 3, 4, 5, 6, 8, 14, 20)]
SLICES += LLTokenizer.general_slices()


class Advance(Struct, array_like=True):
    request_id: int
    start: int  # 0, or as many tokens as earlier steps have brought and forced
    tokens: list[int]


class Follower:
    def __init__(self, tokenizer: LLTokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._mask_bytes = (vocab_size + 7) // 8
        self._constraint: Constraint | None = None
        self._matchers: dict[int, LLMatcher] = {}

    def start(self, constraint: Constraint) -> None:
        used, self._matchers = next(iter(self._matchers.values()), None), {}
        if constraint != self._constraint:
            self._constraint = None
            self._initial = self._compile(constraint)
            self._constraint = constraint
        elif used and used.reset() and not used.is_error():
            self._initial = used  # it has built the lexer states that the next request will need

    def advance(self, step: Advance) -> Mask:
        """Goes on through the tokens that the grammar forces, since a call costs more than a mask."""
        assert self._constraint
        if not step.start:
            self._matchers[step.request_id] = self._initial.deep_copy()
        matcher, forced = self._matchers[step.request_id], list[int]()
        matcher.consume_tokens(step.tokens)
        deadline = time.monotonic() + LOOK_AHEAD_S
        # One at a time, so that a replay which ends among them goes on with the same ones.
        while (token := self._forced_token(matcher)) is not None and time.monotonic() < deadline:
            matcher.consume_token(token)
            forced.append(token)
        bits = self._mask(matcher, self._constraint.param) if token is None else only_token(token)
        return Mask(step.request_id, step.start + len(step.tokens), bits, forced)

    def _compile(self, constraint: Constraint) -> LLMatcher:
        try:
            grammar = translate(constraint, self._tokenizer)
        except MemoryError:
            raise
        except Exception as error:  # the GBNF parser raises plain Exceptions
            raise _refusal(constraint.param, str(error)) from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        self._mask(matcher, constraint.param)
        return matcher

    def _mask(self, matcher: LLMatcher, param: str) -> bytes:
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            reason = matcher.get_error().removesuffix("<non-verbose/>").strip()
            raise _refusal(param, "no text satisfies it" if reason == "NoExtensionBias" else reason)
        return bits[: self._mask_bytes]

    def _forced_token(self, matcher: LLMatcher) -> int | None:
        forced = matcher.compute_ff_tokens()[:1]
        if forced and self._tokenizer.is_special_token(forced[0]):
            name = self._tokenizer.decode_str(forced)
            # llguidance would reject this token where the grammar has only its name, so spell the name out.
            if matcher.compute_ff_bytes().startswith(name.encode()):
                forced = self._tokenizer.greedy_tokenize(name[0])
        return forced[0] if forced else None


def _refusal(param: str, reason: str) -> BadRequest:
    return BadRequest(f"`{param}` cannot be enforced: {reason[:MAX_ERROR_CHARS]}", param)


_follower: Follower


def setup(tokenizer_path: str, vocab_size: int, end_token_ids: list[int]) -> None:
    global _follower
    pipeline = Path(tokenizer_path).read_text("utf-8")
    tokenizer = LLTokenizer(pipeline, eos_token=end_token_ids or None, slices=SLICES)
    _follower = Follower(tokenizer, vocab_size)


def start(constraint: Constraint) -> None:
    _follower.start(constraint)


def advance(steps: list[Advance]) -> list[Mask]:
    return [_follower.advance(step) for step in steps]
