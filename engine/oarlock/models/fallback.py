"""Any other attention-only model: transformers' own modules, with our paged attention and matrix kernels.

The step's tokens go through as one long sequence. That is right only if nothing but attention mixes tokens,
so loading ends with a comparison against the model as transformers runs it.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.utils.logging import disable_progress_bar

from oarlock.config.errors import StartError
from oarlock.layers.mixers import kv_block_bytes
from oarlock.messages.requests import Span
from oarlock.models.decoder import span_rows
from oarlock.models.fallback_spec import model_class, read_model_config
from oarlock.models.foreign import adopt, route_attention
from oarlock.models.spec import MAX_HEAD_SIZE, ModelSpec
from oarlock.models.weights import Weights
from oarlock_kernels.ops import Batch, Heads, Kernels

TRIAL_TOKENS = 16
OWN_ATTENTION = "its attention does not go through transformers' attention interface"


@dataclass(frozen=True)
class _Mask:
    """Stands for a causal mask. The mask, not the config, says which layers have a window."""

    window: int


class _Hidden(dict[str, Tensor]):
    """Stands for the decoder's output, so that the model's own head, with any scale or cap, runs alone."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)

    def __missing__(self, index: int) -> Tensor:
        return self["last_hidden_state"]


class Fallback:
    """Implements `Model`."""

    recordable = False
    num_position_axes = 1

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self.model, self.kernels = model, kernels
        self.table = model.get_input_embeddings()
        decoder = model.get_decoder()
        self.layers = decoder.forward
        if "position_ids" not in inspect.signature(self.layers).parameters:
            raise NotImplementedError("it cannot be told its tokens' positions")
        decoder.forward = lambda *_, inputs_embeds, **__: _Hidden(last_hidden_state=inputs_embeds)
        self.heads: list[Heads] = []  # in the order of a step's attention calls, learnt from the first step
        self.caches: list[Tensor] = []
        route_attention(model, self._attend, lambda local_size=None, **_: _Mask(local_size or 0))

    def embed(self, token_ids: Tensor) -> Tensor:
        hidden: Tensor = self.table(token_ids.clamp(min=0))
        return hidden.to(self.kernels.activation_dtype)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        self.batch, self.num_calls = batch, 0
        output = self.layers(inputs_embeds=hidden[None], position_ids=batch.positions.long(), use_cache=False)
        normed: Tensor = output.last_hidden_state[0]
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float()

    def encode(self, span: Span) -> Tensor:
        return span_rows(span, self.kernels)

    def trial_image(self, max_model_len: int) -> None:
        return None

    def positions(self, num_tokens: int, spans: list[Span]) -> NDArray[np.int32]:
        return np.arange(num_tokens, dtype=np.int32)[None]

    def cache_bytes(self, block_size: int) -> tuple[int, int]:
        return sum(kv_block_bytes(heads, block_size, self.kernels) for heads in self.heads), 0

    def allocate_cache(self, num_blocks: int, block_size: int, num_seats: int) -> None:
        self.caches.clear()
        self.caches += [self.kernels.new_cache(num_blocks, block_size, heads) for heads in self.heads]

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        """Each is [1, heads, tokens, dim], already rotated."""
        call, self.num_calls = self.num_calls, self.num_calls + 1
        if call == len(self.heads):
            self.heads.append(_describe_heads(query, key, value, attention_mask, options))
            self.caches.append(self.kernels.new_cache(1, TRIAL_TOKENS, self.heads[call]))
        value_dim = value.shape[3]
        if value_dim < key.shape[3]:  # as under latent attention
            value = torch.nn.functional.pad(value, (0, key.shape[3] - value_dim))
        qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1)
        rows = qkv.flatten(1).to(self.kernels.activation_dtype).contiguous()
        out = self.kernels.attention(rows, self.caches[call], self.heads[call], self.batch)
        return out.view(1, len(out), -1, query.shape[3])[..., :value_dim], None


def _describe_heads(
    query: Tensor, key: Tensor, value: Tensor, mask: object, options: dict[str, Any]
) -> Heads:
    num_query, num_kv, dim = query.shape[1], key.shape[1], query.shape[3]
    if not isinstance(mask, _Mask):
        raise NotImplementedError("its attention has a mask of its own")
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    if value.shape[3] > dim or dim % 2 or dim > MAX_HEAD_SIZE:
        raise NotImplementedError(f"its keys and values have the sizes {dim} and {value.shape[3]}")
    scale, softcap = options.get("scaling") or dim**-0.5, options.get("softcap") or 0
    return Heads(num_query, num_kv, dim, num_query // num_kv, 0, float(scale), mask.window, float(softcap))


def preload(raw: dict[str, Any]) -> None:
    model_class(read_model_config(raw))


@torch.no_grad()
def load_fallback(spec: ModelSpec, folder: Path | None, weights: Weights) -> Fallback:
    """With no folder, the weights come from `weights.source`."""
    config, kernels = read_model_config(spec.raw), weights.kernels
    cls, options = model_class(config), {"dtype": kernels.dtype, "attn_implementation": "eager"}
    loaded = folder is not None and not weights.restored
    if loaded:
        weights.source.unread()  # names a damaged file
        disable_progress_bar()
        options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = cls.from_pretrained(folder, config=config, **options)
        if wrong := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
            raise StartError(f"The checkpoint lacks {min(wrong)} in the shape that config.json calls for.")
    else:
        with no_init_weights():
            model = cls._from_config(config, **options)
    adopt(
        model, weights, loaded=loaded, table=model.get_input_embeddings(), head=model.get_output_embeddings()
    )
    try:
        return _checked(model, spec, kernels)
    except (NotImplementedError, TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
        if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
            raise
        reason = OWN_ATTENTION if _Mask.__name__ in str(error) else " ".join(str(error).split()).rstrip(".")
        raise StartError(f"The architecture {config.model_type!r} cannot be served: {reason}.") from error


def _checked(model: Any, spec: ModelSpec, kernels: Kernels) -> Fallback:
    """Runs a short prompt as transformers does, then in chunks through the cache, and compares."""

    def ints(*values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=kernels.device)

    length = min(TRIAL_TOKENS, spec.max_model_len)
    token_ids = ints(*((100 + 37 * index) % spec.vocab_size for index in range(length)))
    table = model.get_input_embeddings()
    with table.register_forward_hook(lambda _, __, rows: rows.to(kernels.activation_dtype)):
        expected = model(input_ids=token_ids[None].long(), use_cache=False).logits[0].float()

    fallback, chunks = Fallback(model, kernels), []
    for places in ints(*range(length)).split(5):
        count, end = len(places), int(places[-1]) + 1
        places = places.clone()
        batch = Batch(places[None], places, ints(0, count), ints(end), ints(0), ints([0]), 0, count)
        chunks.append(fallback.logits(fallback.forward(fallback.embed(token_ids[places]), batch)))
    if not fallback.heads:
        raise NotImplementedError(OWN_ATTENTION)
    if expected.shape[1] != spec.vocab_size:
        raise NotImplementedError(f"its head has {expected.shape[1]} rows, not vocab_size")
    error = ((torch.cat(chunks) - expected).std(dim=1) / expected.std(dim=1))[length // 3 :].median()
    if not error < (1e-3 if kernels.dtype == torch.float32 else 0.1):
        raise NotImplementedError(f"on paged attention its logits differ from transformers' by {error:.1%}")
    return fallback
