"""The model's tokenizer, on the tokenizers library alone."""

import re
import subprocess
import sys
from functools import cached_property
from typing import Any

import msgspec
import tokenizers

from oarlock.config.errors import StartError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenizerSource(msgspec.Struct, frozen=True):
    pipeline: str  # a tokenizer.json
    special_tokens: dict[str, Any]  # by role, as templates name them
    chat_templates: dict[str, str]  # "default", and for some models "tool_use"


class Tokenizer:
    def __init__(self, source: TokenizerSource) -> None:
        self.source = source
        self.backend = tokenizers.Tokenizer.from_str(source.pipeline)
        self._added = self.backend.get_added_tokens_decoder()
        self._special_ids = frozenset(id for id, token in self._added.items() if token.special)
        self.eos_token_id: int | None = self.backend.token_to_id(source.special_tokens.get("eos_token", ""))
        self._bytes: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}

    @classmethod
    def load(cls, folder: str) -> "Tokenizer":
        command = [sys.executable, "-P", "-m", "oarlock.server.text.export", folder]
        export = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if export.returncode < 0:  # a signal, so another try may work
            export.check_returncode()
        if export.returncode:
            cause = export.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise StartError(f"The tokenizer in {folder} cannot be loaded: {cause}")
        return cls(msgspec.msgpack.decode(export.stdout, type=TokenizerSource))

    @cached_property
    def max_token_chars(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def special_ids_but(self, kept_texts: frozenset[str]) -> frozenset[int]:
        if not kept_texts:
            return self._special_ids
        return self._special_ids - {self.backend.token_to_id(text) for text in kept_texts}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        return text

    def names(self, ids: list[int]) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return [self.backend.id_to_token(id) or "" for id in ids]

    def token_bytes(self, id: int) -> bytes:
        """What the token adds to a text that has begun. It may be part of a character."""
        if (found := self._bytes.get(id)) is None:
            found = self._bytes[id] = self._spell(id)
        return found

    def token_text(self, id: int) -> str:
        if (found := self._texts.get(id)) is None:
            found = self._texts[id] = self.token_bytes(id).decode(errors="replace")
        return found

    def _spell(self, id: int) -> bytes:
        name: str | None = self.backend.id_to_token(id)
        if name is None:  # models pad their vocabulary past the tokenizer's
            return b""
        # A decoder trims the start of a text, so the token is decoded after another.
        decoder = self.backend.decoder
        text: str = decoder.decode(["a", name])[1:] if decoder else f" {name}"
        if "\ufffd" in text and "\ufffd" not in name:  # not whole characters
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if id in self._added:
                return name.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return text.encode()
