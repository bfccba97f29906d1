"""Times each model family, at about 100M random parameters, against transformers' `generate` on the CPU.

python benchmarks/families.py [FAMILY ...]

Both read the same bfloat16 checkpoint. transformers runs in whichever of bfloat16 and float32 is faster here.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from oarlock import LLM, SamplingParams
from oarlock.config.host import cpu_limit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import auto_class, save_image_processor, save_tokenizer

PROMPT_TOKENS, NEW_TOKENS, BATCHES = 32, 48, (1, 16)
VOCAB_SIZE = 32000
BASE = {"vocab_size": VOCAB_SIZE, "hidden_size": 640, "num_hidden_layers": 14, "tie_word_embeddings": True}
BASE |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DENSE = BASE | {"intermediate_size": 2304, "num_attention_heads": 10, "num_key_value_heads": 2}
VISION = {
    "text_config": DENSE | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
    "tie_word_embeddings": True,
}
TOWER = {"depth": 2, "num_heads": 4}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": DENSE,
    "mistral": DENSE | {"sliding_window": 64},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 64},
    "mixtral": DENSE | {"num_hidden_layers": 8, "intermediate_size": 576, "num_local_experts": 8},
    "qwen3_moe": DENSE
    | {"num_hidden_layers": 8, "moe_intermediate_size": 128, "num_experts": 36, "num_experts_per_tok": 4},
    "jamba": DENSE | {"num_hidden_layers": 8, "intermediate_size": 1536, "num_experts": 4},
    "mamba": BASE | {"num_hidden_layers": 30},
    "qwen2_vl": VISION | {"vision_config": TOWER | {"embed_dim": 128, "hidden_size": 640}},
    "qwen2_5_vl": VISION
    | {"vision_config": TOWER | {"hidden_size": 128, "intermediate_size": 256, "out_hidden_size": 640}},
    "gpt2": BASE | {"hidden_size": 768, "num_hidden_layers": 11},
}

Generate = Callable[[torch.Tensor, int], int]  # (prompts, new tokens for each) -> tokens generated


def tokens_per_second(generate: Generate, batch: int, runs: int, new_tokens: int = NEW_TOKENS) -> float:
    """The best of `runs`, prefill included. Each run has new prompts, so none is found in a cache."""
    generate(torch.randint(10, VOCAB_SIZE, (batch, 2)), 2)
    rates = []
    for _ in range(runs):
        prompts = torch.randint(10, VOCAB_SIZE, (batch, PROMPT_TOKENS * new_tokens // NEW_TOKENS))
        started_at = time.perf_counter()
        generated = generate(prompts, new_tokens)
        rates.append(generated / (time.perf_counter() - started_at))
        assert generated == batch * new_tokens
    return max(rates)


def with_oarlock(llm: LLM, prompts: torch.Tensor, new_tokens: int) -> int:
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts.tolist()], params, use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results)


def with_transformers(model: Any, prompts: torch.Tensor, new_tokens: int) -> int:
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)
    return int(tokens.numel() - prompts.numel())


def measure(family: str, folder: Path, runs: int) -> list[str]:
    config = transformers.AutoConfig.for_model(family, **SHAPES[family])
    model = auto_class(config).from_config(config).bfloat16().eval()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    save_image_processor(folder)
    with LLM(folder, device="cpu", max_model_len=256) as llm:
        ours = [tokens_per_second(partial(with_oarlock, llm), batch, runs) for batch in BATCHES]

    def theirs(dtype: torch.dtype, batch: int, runs: int, new_tokens: int) -> float:
        return tokens_per_second(partial(with_transformers, model.to(dtype)), batch, runs, new_tokens)

    cells = [family, f"{model.num_parameters() / 1e6:.0f}M"]
    for batch, rate in zip(BATCHES, ours, strict=True):
        dtype = max((torch.bfloat16, torch.float32), key=partial(theirs, batch=batch, runs=1, new_tokens=6))
        baseline = theirs(dtype, batch, runs, NEW_TOKENS)
        name = str(dtype).removeprefix("torch.")
        cells += [f"{rate:,.0f}", f"{baseline:,.0f} ({name})", f"**{rate / baseline:.1f}x**"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(SHAPES))
    parser.add_argument("--runs", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.families) - SHAPES.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(SHAPES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(cpu_limit())
    torch.manual_seed(0)

    print(f"Output tokens/s on {cpu_limit()} cores, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out.\n")
    titles = ["family", "parameters"]
    for batch in BATCHES:
        titles += [f"{batch} at once: oarlock", "transformers", "ratio"]
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    for family in args.families or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(family, Path(folder), args.runs))} |", flush=True)


if __name__ == "__main__":
    main()
