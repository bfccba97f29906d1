"""Times `LLM.generate`, of oarlock or of a package with the same interface.

python benchmarks/offline.py; other/bin/python benchmarks/offline.py --package vllm
"""

import argparse
import importlib
import random
import statistics
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", default="oarlock")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=19)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    package, chance = importlib.import_module(options.package), random.Random(0)
    llm = package.LLM(options.model, dtype="bfloat16", max_model_len=2304, max_num_seqs=32)
    sampling = package.SamplingParams(temperature=0, max_tokens=41, ignore_eos=True)
    rates = []
    for _ in range(1 + options.runs):  # the first warms up
        prompts = [
            {"prompt_token_ids": chance.choices(range(100, 8000), k=23)} for _ in range(options.prompts)
        ]
        start = time.perf_counter()
        answers = llm.generate(prompts, sampling, use_tqdm=False)
        rates.append(
            sum(len(answer.outputs[0].token_ids) for answer in answers) / (time.perf_counter() - start)
        )
    print(f"{options.package}: {statistics.median(rates[1:]):.0f} tokens/s for {options.prompts} prompts")


if __name__ == "__main__":
    main()
