"""Bounds on what one client can cost. Those that depend on the deployment are flags."""

MAX_HEAD_BYTES = 64 << 10
HEAD_TIMEOUT_S = 30.0
BODY_TIMEOUT_S = 120.0
IDLE_CONNECTION_TIMEOUT_S = 120  # above proxies' own, so that they close first and lose no request
UNREAD_TIMEOUT_S = 300
MAX_UNQUEUED_REQUESTS = 1024  # open beyond --max-num-queued-reqs: being read, admitted or written
NUM_LARGEST_BODIES = 8  # bodies that the journal does not count share this many times --max-body-bytes
SMALL_BODY_BYTES = 64 << 10  # never refused for want of that room

MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 100_000
MAX_JSON_VALUES = 2_000_000
MAX_JSON_QUOTES = 1_000_000
MAX_JSON_DIGITS = 400  # schemas spell out the largest float64, which has 309

MAX_CHOICES = 2048  # prompts times n
MAX_MESSAGES = 8192
MAX_MESSAGE_PARTS = 16384  # content parts and tool calls, in all messages
MAX_TEMPLATE_VARIABLES = 1024
MAX_TOKENIZED = 2_000_000
MAX_TEXT_CHARS = 64 << 20  # that a template or token ids may yield
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARS = 256
MAX_LOGIT_BIASES = 16384
MAX_REQUEST_ID_CHARS = 256
MAX_LOGPROBS_PER_TOKEN = 50_000  # choices times alternatives; one choice may always have --max-logprobs

# Text work up to these sizes takes a few milliseconds and is done on the event loop. More goes to a helper.
INLINE_CHARS = 16_384
INLINE_ITEMS = 128
# Tokenizing takes hundreds of bytes a character. Larger texts take turns, so that none is refused for the
# memory that another uses, and the other helpers stay free for ordinary prompts.
LARGE_TEXT_CHARS = 128 << 10
TEXT_DEADLINE_S = 10.0
