"""Prints a folder's tokenizer as transformers builds it.

This is a process of its own so that the API process never pays for transformers, in memory or in pauses.
"""

import json
import sys
from pathlib import Path

import msgspec

from oarlock.server.text.tokenizer import TokenizerSource


def export(folder: str) -> TokenizerSource:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers spends seconds importing it
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    backend = tokenizer.backend_tokenizer
    if backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary")
    backend.no_truncation()
    backend.no_padding()
    templates = tokenizer.chat_template or {}
    # Vision models may keep the template that knows images where only their processor looks.
    processors = Path(folder, "chat_template.json")
    if processors.exists() and not processors.with_suffix(".jinja").exists():
        templates = json.loads(processors.read_bytes())["chat_template"]
    return TokenizerSource(
        pipeline=backend.to_str(),
        special_tokens=tokenizer.special_tokens_map,
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
    )


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(msgspec.msgpack.encode(export(sys.argv[1])))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
