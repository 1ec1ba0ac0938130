"""Cached ids must be the ids that the tokenizer gives for the whole text."""

import random
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import async_test
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from etude.gateway.chat import text_encoder
from etude.gateway.chat.text_encoder import TextEncoder, pack_ids

FRAGMENTS = [
    *"ab1.,'é中 \n\r\t\x1c\x85\xa0\u0301\u2000\u3000",
    "  ",
    "'s",
    "23",
    " the",
    "<|end|>",
    "x" * 250,
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=40).map("".join)


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | options)


def split(expression):
    splitter = pre_tokenizers.Split(Regex(expression), "isolated")
    return pre_tokenizers.Sequence([splitter, byte_level(use_regex=False)])


def trained(splitter, normalizer=None, added="<|end|>"):
    """Its merges are learned with no splitting, so that a wrong cut changes the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = byte_level(use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([a + b for a in FRAGMENTS for b in FRAGMENTS], trainer)
    backend.pre_tokenizer, backend.normalizer = splitter, normalizer
    backend.add_special_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def qwen():
    backend = Qwen2Tokenizer().backend_tokenizer
    return trained(backend.pre_tokenizer, backend.normalizer)


def llama3():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    return trained(split(TikTokenConverter().pattern))


CUT = {
    "qwen": qwen,
    "llama3": llama3,
    "smollm2": lambda: trained(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level()])),
}
NOT_CUT = {
    "no expression": lambda: trained(byte_level(use_regex=False)),
    "unknown expression": lambda: trained(split(r"\S+ ?|\s")),
    "prefix space": lambda: trained(byte_level(add_prefix_space=True)),
    "prepending normalizer": lambda: trained(byte_level(), normalizers.Prepend("_")),
    "stripping token": lambda: trained(byte_level(), added=AddedToken("<|end|>", rstrip=True)),
    "token with a space": lambda: trained(byte_level(), added="a the"),
}


@pytest.mark.parametrize("kind", CUT | NOT_CUT)
def test_ids_equal_the_tokenizers(kind):
    tokenizer = (CUT | NOT_CUT)[kind]()
    encoder = TextEncoder(tokenizer)
    assert encoder.cuts_text == (kind in CUT)

    @settings(max_examples=150 if kind in CUT else 20)
    @given(texts)
    @async_test
    async def check(text):
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert await encoder.encode(text) == expected
        assert encoder.encode_blocking(text) == expected

    check()


def sentencepiece():
    """Only the start of a whole text gets a space, so a cut after an added token would change the ids."""
    return trained(pre_tokenizers.Metaspace("Ġ", prepend_scheme="first", split=False))


def with_tokens(*added):
    tokenizer = CUT["smollm2"]()
    tokenizer.backend_tokenizer.add_special_tokens(list(added))
    return tokenizer


HAS_SECTIONS = CUT | NOT_CUT | {"sentencepiece": sentencepiece}
HAS_NO_SECTIONS = {
    "token with a space": HAS_SECTIONS.pop("token with a space"),  # it has no <|end|>
    "takes the space before it": lambda: trained(byte_level(), added=AddedToken("<|end|>", lstrip=True)),
    "ends another token": lambda: with_tokens("a<|end|>"),
    "begins inside another token": lambda: with_tokens("a<"),
    "follows a single word": lambda: with_tokens(AddedToken("b", single_word=True)),
}


@pytest.mark.parametrize("kind", HAS_SECTIONS | HAS_NO_SECTIONS)
@async_test
async def test_a_branching_conversation_gets_the_ids_of_each_whole_prompt(kind):
    tokenizer, rng = (HAS_SECTIONS | HAS_NO_SECTIONS)[kind](), random.Random(0)
    encoder, encoded, prompts = TextEncoder(tokenizer, "Hi<|end|>"), {}, [""]
    for _ in range(150):
        start = rng.choice(prompts)
        start = start[: rng.choice([len(start), rng.randint(0, len(start))])]
        prompts.append(start + "".join(rng.choices([*FRAGMENTS, *["<|end|>"] * 6], k=10)))
        expected = tokenizer.encode(prompts[-1], add_special_tokens=False)
        assert await encoder.encode_pieces(prompts[-1:], encoded) == pack_ids(expected)
    assert bool(encoded) == (kind in HAS_SECTIONS)


class Watched(TextEncoder):
    def __init__(self, tokenizer, sample=""):
        super().__init__(tokenizer, sample)
        self.seen = []

    def _tokenize(self, texts):
        self.seen += [(text, threading.current_thread()) for text in texts]
        return super()._tokenize(texts)


@async_test
async def test_a_long_text_goes_to_a_thread_and_its_prefix_is_reused(reference):
    encoder, prefix = Watched(reference), " ".join(map(str, range(8000)))
    assert await encoder.encode(prefix) == reference.encode(prefix)
    assert threading.current_thread() not in {thread for _, thread in encoder.seen}
    encoder.seen.clear()
    assert await encoder.encode(prefix + " more") == reference.encode(prefix + " more")
    assert 0 < sum(len(text) for text, _ in encoder.seen) < 300


@async_test
async def test_many_short_new_sections_go_to_a_thread_together(reference):
    encoder, text = Watched(reference, "<|im_end|>"), "<|im_end|>".join(map(str, range(4000)))
    assert await encoder.encode(text) == reference.encode(text)
    assert threading.current_thread() not in {thread for _, thread in encoder.seen}


@async_test
async def test_the_cache_is_bounded(reference, monkeypatch):
    monkeypatch.setattr(text_encoder, "_PASSAGE_CACHE_CHARS", 100)
    monkeypatch.setattr(text_encoder, "_WORD_CACHE_CHARS", 100)
    encoder = Watched(reference)
    for text in ["first", *map(str, range(200)), "first"]:
        assert await encoder.encode(text) == reference.encode(text)
    assert [text for text, _ in encoder.seen].count("first") == 2


@async_test
async def test_truncation_saved_with_a_tokenizer_is_not_applied():
    tokenizer = CUT["smollm2"]()
    tokenizer.backend_tokenizer.enable_truncation(1)
    assert len(await TextEncoder(tokenizer).encode("中é中é.,.,")) > 1
