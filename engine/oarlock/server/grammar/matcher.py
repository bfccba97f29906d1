"""llguidance, inside a helper. A helper follows the choices of one request at a time."""

from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct

from oarlock.server.errors import BadRequest
from oarlock.server.grammar.constraint import Constraint
from oarlock.server.grammar.translate import translate

MAX_ERROR_CHARS = 500
# The default budget for building a lexer refuses enums and choices of a size that users do send.
LIMITS = LLParserLimits(initial_lexer_fuel=20_000_000, max_items_in_row=20_000, verbose_errors=False)
# Sets of tokens that a mask can take whole. The short ones serve the end of a string with a `maxLength`.
SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 3, 4, 5, 6, 8, 14, 20)]
SLICES += LLTokenizer.general_slices()


class Advance(Struct, array_like=True):
    request_id: int
    tokens: list[int]  # generated since the last one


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

    def advance(self, step: Advance) -> bytes:
        assert self._constraint
        if step.request_id not in self._matchers:
            self._matchers[step.request_id] = self._initial.deep_copy()
        matcher = self._matchers[step.request_id]
        matcher.consume_tokens(step.tokens)
        return self._mask(matcher, self._constraint.param)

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
        may_be_forced = len(bits.strip(b"\0")) == 1  # a forced token is alone in its mask
        if may_be_forced and (text := self._forced_text_that_spells_a_special_token(matcher)):
            first = self._tokenizer.greedy_tokenize(text[0])[0]
            return (1 << first).to_bytes(self._mask_bytes, "little")
        return bits[: self._mask_bytes]

    def _forced_text_that_spells_a_special_token(self, matcher: LLMatcher) -> str:
        """llguidance would allow only that token, and then reject it. So it has to be spelled out."""
        forced = matcher.compute_ff_tokens()[:1]
        if forced and self._tokenizer.is_special_token(forced[0]):
            name = self._tokenizer.decode_str(forced)
            return name if matcher.compute_ff_bytes().startswith(name.encode()) else ""
        return ""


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


def advance(steps: list[Advance]) -> list[bytes]:
    return [_follower.advance(step) for step in steps]
