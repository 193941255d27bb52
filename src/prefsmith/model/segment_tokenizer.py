"""Tokenizes the turns that conversations share only once.

The `tokenizers` library first splits a text at its added tokens, and then normalizes and tokenizes each piece
independently. So cutting a text before such a token does not change its ids. The token stays with the text
that follows it, because SentencePiece tokenizers add a space only at offset 0.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, chain
from operator import add
from typing import Any

import numpy as np

from prefsmith.model.packing import Tokens

# Bounds the library's temporary `Encoding` objects.
_SEGMENTS_PER_CALL = 2048
_PROBE_TEXTS = ("user\nHello, world.", " Two  spaces ", "\n\n", "", "e\u0301 12\u4e2d")


@dataclass(frozen=True)
class SegmentTokenizer:
    """Cuts texts before each match of `boundary_pattern`, and tokenizes each distinct segment once."""

    tokenizer: Any
    boundary_pattern: re.Pattern[str]

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> SegmentTokenizer | None:
        """Return None unless the segments of a text have the same ids as the whole text in `tokenizer`."""
        # A subclass can change the text before the library sees it.
        owners = {getattr(tokenizer, name).__module__ for name in ("__call__", "_encode_plus")}
        stock_owners = {"transformers.tokenization_utils_base", "transformers.tokenization_utils_tokenizers"}
        if owners != stock_owners or tokenizer.split_special_tokens:
            return None
        if not (boundaries := _find_boundary_tokens(list(tokenizer.added_tokens_decoder.values()))):
            return None
        segment_tokenizer = cls(tokenizer, re.compile(f"({'|'.join(map(re.escape, boundaries))})"))
        probes = [text.join(["", *boundaries, ""]) for text in _PROBE_TEXTS]
        expected_ids = tokenizer(probes, add_special_tokens=False, verbose=False)["input_ids"]
        actual_ids = [tokens.tolist() for tokens in segment_tokenizer.tokenize_texts(probes)]
        return segment_tokenizer if actual_ids == expected_ids else None

    def tokenize_texts(self, texts: Sequence[str]) -> list[Tokens]:
        """Return the ids that `tokenizer(texts, add_special_tokens=False)` returns."""
        backend = self.tokenizer.backend_tokenizer
        # transformers leaves the options of its last call in the backend.
        if backend.padding or backend.truncation:
            backend.no_padding()
            backend.no_truncation()
        segment_lists = list(map(self._split_text, texts))
        tokens_by_segment = {}
        for segments in batched(dict.fromkeys(chain.from_iterable(segment_lists)), _SEGMENTS_PER_CALL):
            encodings = backend.encode_batch_fast(segments, add_special_tokens=False)
            for segment, encoding in zip(segments, encodings, strict=True):
                tokens_by_segment[segment] = np.array(encoding.ids, np.int32)
        return [
            np.concatenate([tokens_by_segment[segment] for segment in segments]) for segments in segment_lists
        ]

    def _split_text(self, text: str) -> list[str]:
        first_segment, *pieces = self.boundary_pattern.split(text)
        return [first_segment, *map(add, pieces[::2], pieces[1::2], strict=True)]


def _find_boundary_tokens(added_tokens: list[Any]) -> list[str]:
    """Return the special tokens at whose first character the library always starts a new piece."""
    candidates = [
        token.content
        for token in added_tokens
        # A neighbouring token's `rstrip` or `single_word` depends on whitespace and word characters.
        if token.special and not token.normalized and re.match(r"[^\w\s]", token.content)
    ]
    first_characters = {candidate[0] for candidate in candidates}
    # A match can begin before a candidate and overlap it, or depend on the text before it.
    conflicting_texts = {
        token.content[offset:]
        for token in added_tokens
        for offset, character in enumerate(token.content)
        if character in first_characters and (offset or token.lstrip or token.single_word)
    }
    return [
        candidate
        for candidate in candidates
        if not any(text.startswith(candidate) or candidate.startswith(text) for text in conflicting_texts)
    ]
