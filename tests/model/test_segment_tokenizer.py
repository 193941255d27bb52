"""Tokenizing by segment must give the ids of the whole text."""

import random
from pathlib import Path

import pytest
import trl
from support import generate_learnable_pairs, load_small_tokenizer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prefsmith.model.rendering import Renderer
from prefsmith.model.segment_tokenizer import SegmentTokenizer

ALPHABET = "ab <>|\n_"
TOKEN_CONTENTS = ("<a>", "<b>", "<a>b", "b<a", "|<", "<<", "|a|", "ab", " <", "\n", ">|")
NORMALIZERS = (None, normalizers.Strip(), normalizers.Prepend("_"), normalizers.Replace("  ", " "))
PRE_TOKENIZERS = (
    None,
    pre_tokenizers.Metaspace("_", "first"),
    pre_tokenizers.Metaspace("_", "always"),
    pre_tokenizers.Whitespace(),
)


def build_random_tokenizer(rng, tokenizer_class=PreTrainedTokenizerFast):
    """Return a tokenizer whose added tokens overlap each other and have random options."""
    merges = [(left, right) for left in ALPHABET for right in ALPHABET if rng.random() < 0.3]
    vocabulary = {token: index for index, token in enumerate([*ALPHABET, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.normalizer = rng.choice(NORMALIZERS)
    backend.pre_tokenizer = rng.choice(PRE_TOKENIZERS)
    for content in rng.sample(TOKEN_CONTENTS, 4):
        options = {name: rng.random() < 0.2 for name in ("single_word", "normalized")}
        # The library cannot strip whitespace around a token that is itself whitespace.
        if content.strip() == content:
            options |= {name: rng.random() < 0.2 for name in ("lstrip", "rstrip")}
        else:
            options["normalized"] = False
        backend.add_tokens([AddedToken(content, special=rng.random() < 0.8, **options)])
    return tokenizer_class(tokenizer_object=backend)


def test_ids_equal_those_of_the_whole_text_for_random_tokenizers():
    rng = random.Random(0)
    segmented_count = 0
    for _ in range(1000):
        tokenizer = build_random_tokenizer(rng)
        if segment_tokenizer := SegmentTokenizer.from_tokenizer(tokenizer):
            segmented_count += 1
            pieces = [*ALPHABET, *tokenizer.added_tokens_encoder]
            texts = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(60)]
            actual_ids = [tokens.tolist() for tokens in segment_tokenizer.tokenize_texts(texts)]
            assert actual_ids == tokenizer(texts, add_special_tokens=False).input_ids
    assert segmented_count > 150


def test_tokenizer_that_overrides_encoding_or_splits_special_tokens_is_not_segmented():
    class LowercaseTokenizer(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([item.lower() for item in text], **options)

    backend = load_small_tokenizer().backend_tokenizer
    assert SegmentTokenizer.from_tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert not SegmentTokenizer.from_tokenizer(LowercaseTokenizer(tokenizer_object=backend))
    assert not SegmentTokenizer.from_tokenizer(
        PreTrainedTokenizerFast(tokenizer_object=backend, split_special_tokens=True)
    )


@pytest.mark.parametrize("family", ["qwen3", "smollm2"])
def test_renderer_tokenizes_a_shared_turn_once_and_ignores_earlier_padding(family, monkeypatch):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=load_small_tokenizer().backend_tokenizer)
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{family}.jinja").read_text()
    renderer = Renderer(tokenizer, 1000)
    conversations = [side for pair in generate_learnable_pairs(8, prompts=1) for side in pair.conversations]
    expected_ids = [tokenizer.apply_chat_template(messages).input_ids for messages, _ in conversations]
    renderer.encode_conversations(conversations[:1])
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2)

    segments = []
    encode_batch_fast = Tokenizer.encode_batch_fast

    def record_segments(backend, batch, **options):
        segments.extend(batch)
        return encode_batch_fast(backend, batch, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch_fast", record_segments)
    assert [tokens.tolist() for tokens in renderer.encode_conversations(conversations)] == expected_ids
    assert sum("Question" in segment for segment in segments) == 1
