"""Grammars in every model's own format. They allow valid calls as the model writes them, and no others."""

import asyncio
import functools
import itertools
import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from support.models import tiny_tokenizer
from support.templates import template_source, with_own_tokens
from tokenizers import Tokenizer, decoders, models

from etude.gateway import ChatTokenizer
from etude.gateway.chat.structured_output import GrammarWriter
from etude.gateway.chat.tool_calls import FunctionCall
from etude.gateway.chat.vocabulary import grammar_vocabulary
from etude.gateway.errors import ClientError
from etude.gateway.request import ModelRequest, Toolset

TEMPLATES = [
    *("qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "glm4moe", "glm5_1", "mistral_medium_3_5", "llama3_1"),
    *("deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash", "lfm2_2_5", "lfm2_2_5_v3", "olmo3_instruct"),
    *("muse_spark", "inkling", "mistral_nemo", "mistral_7b_v0_3", "minicpm5", "smollm2"),
]
NODE = {
    "type": "object",
    "properties": {"id": {"enum": [1, "a", None, [True]]}, "next": {"$ref": "#/$defs/node"}},
    "required": ["id"],
    "additionalProperties": False,
}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "count": {"type": "integer", "minimum": -5, "maximum": 5},
    "kind": {"enum": ["it's", 'a "b"', "12"]},
    "list": {"type": "array", "items": {"$ref": "#/properties/count"}, "minItems": 1, "maxItems": 2},
    "node": {"$ref": "#/$defs/node"},
    "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 6}, {"type": "null"}]},
    "on": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["count", "note"],
    "additionalProperties": False,
    "$defs": {"node": NODE},
}
VALID = {
    "code": "07",
    "count": -2,
    "kind": "12",
    "list": [1, 2],
    "node": {"id": 1, "next": {"id": "a"}},
    "note": " é <",
    "on": True,
}
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "get_any", "parameters": {"type": "object"}}},
]
QUESTION = {"role": "user", "content": "Is it warm?"}


class Language:
    """A request's grammar for a template, with the parser that reads its replies."""

    def __init__(self, name, tools=TOOLS, required=False, **fields):
        self.tokenizer, self.base = with_own_tokens(name)
        prompt = self.tokenizer.encode_literal(self.tokenizer.template.render([QUESTION]))
        self.parser = self.tokenizer.reply_parser(prompt, tools)
        request = ModelRequest("agent", "m", [QUESTION], toolset=Toolset(tools, required), **fields)
        self.constraint = asyncio.run(GrammarWriter(self.tokenizer).constrain(request, self.parser))
        self.start = LLMatcher(vocabulary_of(name), self.constraint.grammar.lark, log_level=0)
        assert not self.start.get_error()
        form = self.parser.reasoning_format
        self.no_thoughts = form.close * (self.parser.thinking == "open")

    def allows(self, text):
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode_literal(text)) and matcher.is_accepting()

    def call(self, name, arguments, content=""):
        return self.no_thoughts + self.parser.write_answer(
            content, [FunctionCall(name, json.dumps(arguments))]
        )

    def walk(self, rng, start):
        """A random reply, which prefers the tokens that formats are made of. None if it grew too long."""
        matcher, ids = self.start.deep_copy(), self.tokenizer.encode_literal(start)
        assert matcher.consume_tokens(ids)
        likely = {*self.tokenizer.encode_literal("\"'<>/\n,]}) "), *self.tokenizer.added_tokens}
        while len(ids) < 900:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            [token] = rng.choices(allowed, [20 if token in likely else 1 for token in allowed])
            if token in self.tokenizer.end_ids:
                return self.tokenizer.decode(ids)
            assert matcher.consume_token(token)
            ids.append(token)
        return None

    def read(self, text):
        return self.parser.split_calls(self.parser.split_thinking(text)[1])


@functools.cache
def vocabulary_of(name):
    tokenizer = with_own_tokens(name)[0]
    return LLTokenizer(tokenizer.vocabulary.tokenizer_json, eos_token=list(tokenizer.end_ids))


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_call_that_a_grammar_allows_reads_back_and_fits_its_schema(name):
    language, rng = Language(name, TOOLS[:1], required=True), random.Random(name)
    walks = (language.walk(rng, language.no_thoughts) for _ in range(200))
    texts = list(itertools.islice(filter(None, walks), 8))
    assert len(texts) == 8 and not language.constraint.unenforced
    for text in texts:
        content, calls = language.read(text)
        assert calls and not content, text
        for call in calls:
            assert jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(call.arguments)), text


@pytest.mark.parametrize("name", TEMPLATES)
def test_strict_tools_leave_text_free_and_allow_only_valid_calls(name):
    language = Language(name)
    said = "Let me <see>.\n" if language.parser.tool_format.content_first else ""
    assert language.allows(language.no_thoughts + language.parser.write_answer('{"a": 1} <b> [x]\n', []))
    assert language.allows(language.call("get", VALID, said))
    assert language.allows(language.call("get", {"count": 5, "note": None}))
    assert language.allows(language.call("get_any", {"a": "x", "b": [1.5, {"c": None}]}))
    assert not language.allows(language.call("other", VALID, said))
    assert not language.allows(language.call("get", {"count": 1}))
    for wrong in (
        {"count": 6},
        {"code": "7"},
        {"kind": "b"},
        {"list": []},
        {"node": {"id": 2}},
        {"note": "seventh"},
        {"x": 1},
    ):
        assert not language.allows(language.call("get", VALID | wrong, said)), wrong


@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_is_free_and_the_answer_is_not(name):
    language = Language(name, schema={"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object"})
    parser, form = language.parser, language.parser.reasoning_format
    answer = parser.write_answer('{"a": 1}', [])
    assert language.allows(language.no_thoughts + answer) and language.allows(language.call("get", VALID))
    assert not language.allows(language.no_thoughts + parser.write_answer("It is.", []))
    thoughts = form.open * (parser.thinking != "open") + "\nAny {text} <at> all.\n"
    whole = thoughts + form.close + "\n\n" * (not form.answer_open) + answer
    assert language.allows(whole) == (parser.thinking != "off") and not language.allows(thoughts)


def test_gpt_oss_may_call_as_it_does_and_not_only_as_its_template_writes():
    language = Language("gptoss")
    text = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"count":1,"note":null}'
    assert language.allows(text) and [call.name for call in language.read(text)[1]] == ["get"]


def test_a_mistral_call_may_have_an_id_that_its_template_would_take():
    language, text = (
        Language("mistral_nemo"),
        '[TOOL_CALLS][{"name": "get_any", "arguments": {}, "id": "%s"}]',
    )
    assert language.allows(text % "Ab3dEf6h9") and not language.allows(text % "Ab3")


def test_minicpm_may_put_any_string_in_cdata_and_must_if_it_has_markup():
    language = Language("minicpm5")
    text = '<function name="get"><param name="count">1</param><param name="note">%s</param></function>'
    assert all(language.allows(text % note) for note in ("a", "<![CDATA[a]]>", "<![CDATA[a&<\nbc]]>"))
    assert not any(language.allows(text % note) for note in ("a&", "<![CDATA[]]>", "<![CDATA[seventh]]>"))


def test_ordinary_tokens_cannot_spell_a_special_one_to_escape_the_grammar():
    language = Language("gemma4_v5")
    spelled = [token for letter in "<|tool_call>" for token in language.tokenizer.encode_literal(letter)]
    assert language.start.deep_copy().try_consume_tokens(spelled) == len(spelled) - 1


def test_added_tags_are_text_unless_the_format_has_them():
    base = tiny_tokenizer()
    base.chat_template = template_source("qwen3")
    base.add_tokens(["<think>", "<code>", "</think>", "<tool_call>", "</tool_call>"])  # as SmolLM3 has them
    tokenizer = ChatTokenizer(base, {})
    vocabulary = LLTokenizer(tokenizer.vocabulary.tokenizer_json, eos_token=tokenizer.end_id)
    assert vocabulary.vocab_size == tokenizer.size

    def start(tools, **fields):
        request = ModelRequest("agent", "m", [QUESTION], toolset=Toolset(tools), **fields)
        parser = tokenizer.reply_parser(tokenizer.encode_literal("Hi"), tools)
        constraint = asyncio.run(GrammarWriter(tokenizer).constrain(request, parser))
        return LLMatcher(vocabulary, constraint.grammar.lark, log_level=0)

    free = tokenizer.encode_literal('<think><code></think>Use <code>.<tool_call>\n{"name": "get_any"')
    assert start(TOOLS).try_consume_tokens(free) == len(free)
    forced = "a<code>b</think>c<|im_start|>d"
    matcher = start([], one_of=(forced,))
    assert matcher.consume_tokens(tokenizer.encode_literal("a"))
    ids = matcher.compute_ff_tokens()
    assert matcher.consume_tokens(ids) and matcher.is_accepting() and tokenizer.decode(ids) == forced[1:]


def test_what_a_models_own_syntax_cannot_express_is_named():
    parameters = {"properties": {"a": {"type": "string", "format": "date", "pattern": "^a|[0-9]$"}}}
    tools = [{"type": "function", "function": {"name": "get", "parameters": parameters, "strict": True}}]
    unenforced = [Language(name, tools).constraint.unenforced for name in ("qwen3", "qwen3_5_think")]
    assert unenforced == [(), ("format", "pattern")]


@pytest.mark.parametrize(("links", "branches"), [(40, 2), (900, 1)])
def test_references_that_multiply_or_never_end_are_refused(links, branches):
    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * branches} for n in range(links)}
    parameters = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain | {f"d{links}": {}}}
    tools = [{"type": "function", "function": {"name": "get", "parameters": parameters, "strict": True}}]
    with pytest.raises(ClientError, match="cannot be enforced"):
        Language("qwen3_5_think", tools)


def test_a_byte_fallback_vocabulary_keeps_its_ids_when_its_merges_spell_a_control_token():
    texts = ["<unk>", "</s>", "<b>", *(f"<0x{byte:02X}>" for byte in range(256)), *"<>/sb▁", "</", "s>"]
    merges = [("<", "/"), ("s", ">"), ("</", "s>")]
    ids_by_text = {text: token for token, text in enumerate(texts)}
    backend = Tokenizer(models.BPE(ids_by_text, merges, unk_token="<unk>", byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_special_tokens(["<unk>", "</s>"])
    backend.add_tokens(["<b>"])
    vocabulary = LLTokenizer(grammar_vocabulary(backend, len(texts), {0, 1}).tokenizer_json, eos_token=1)
    assert vocabulary.vocab_size == len(texts)
    assert [vocabulary.is_special_token(token) for token in range(4)] == [True, True, False, False]
    assert [texts[token] for token in vocabulary.tokenize_str("</s>")] == ["</", "s>"]
