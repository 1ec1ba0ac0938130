"""Real templates' own tool calls and reasoning: read whole and streamed, sent back, and demonstrated."""

import asyncio
import json
import random
import re

import pytest
from support.demonstrations import encode_demonstration
from support.models import tiny_tokenizer
from support.samplers import ScriptedSampler
from support.templates import UNKNOWN_CALLS, template_names, template_source, with_own_tokens

from etude.errors import DataError, RunError
from etude.gateway import ChatTokenizer, SamplerBackend, Session
from etude.gateway.errors import ClientError, ServerError
from etude.gateway.request import ModelRequest, Toolset
from etude.records import EpisodeSpec

FAMILIES = {
    "qwen3": "Hermes JSON",
    "qwen3_5_think": "Qwen XML",
    "nemotron_3_nano": "Qwen XML",
    "gptoss": "Harmony",
    "gemma4_v5": "Gemma 4",
    "glm4moe": "GLM 4.5",
    "glm5_1": "GLM 4.7",
    "mistral_medium_3_5": "Mistral",
    "mistral_nemo": "Mistral JSON list",
    "mistral_7b_v0_3": "Mistral JSON list",
    "llama3_1": "Llama 3 JSON",
    "deepseekv3_v2": "DeepSeek V3",
    "deepseekv3_v5": "DeepSeek V3.1",
    "deepseekv4_1_flash": "DeepSeek DSML",
    "lfm2_2_5": "LFM2 Python",
    "lfm2_2_5_v3": "LFM2 Python",
    "olmo3_instruct": "OLMo 3 Python",
    "muse_spark": "Muse XML",
    "minicpm5": "MiniCPM XML",
    "inkling": "Inkling JSON",
}
# These mention tool calls only to leave them out, or write them only for a turn whose content is null.
WRITE_NO_CALLS = ("deepseek_r1_distill", "deepseekv3_v3", "mistral_v2", "olmo3_think")
TOOL_TEMPLATES = [
    name
    for name in template_names()
    if "tool_calls" in template_source(name) and not name.startswith(WRITE_NO_CALLS)
]
# These leave out a past turn's reasoning, or the empty block that the prompt gave it, even in a tool loop.
DROP_EARLIER_REASONING = {"deepseekv3", "deepseekv3_v2", *(f"gemma4_v{n}" for n in (2, 6, 7, 8, 9, 10))}
PROPERTIES = {
    "text": {"type": "string"},
    "code": {"$ref": "#/$defs/code"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "ratio": {"type": ["number", "null"]},
    "on": {"type": "boolean"},
    "list": {"type": "array"},
    "options": {"type": "object"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it", "parameters": PARAMETERS}}
    for name in ("look_up", "files.read-all")
]
QUESTION = {"role": "user", "content": "Is it warm?"}
PIECES = [
    *" \n\t\"'\\,:{}[]()<>&=é",
    "  ",
    "\\n",
    "007",
    "1.5",
    "true",
    "日本語",
    "Привет",
    "🙂",
    "<b>",
    "]]>",
    "<![CDATA[",
    "a b",
]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([0, 1, 1, 3, 6])))


def random_value(rng, depth=2):
    kinds = [random_text(rng), rng.randint(-99, 2**60), rng.uniform(-1, 1) ** 21, True, False, None]
    if depth:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        kinds += [items, dict(zip(["key", "two words", "ключ"], items, strict=False))] * 2
    return rng.choice(kinds)


def random_call(rng):
    values = {
        "text": random_text(rng),
        "code": str(rng.randrange(100)),
        "note": rng.choice([None, random_text(rng)]),
        "count": rng.randint(-5, 5),
        "ratio": rng.choice([None, 0.25, 1e-7]),
        "on": rng.random() < 0.5,
        "list": [random_value(rng) for _ in range(rng.randrange(3))],
        "options": {"inner": random_value(rng)},
    }
    keys = rng.sample(sorted(values), rng.choice([0, 1, 3, 8]))
    return rng.choice(TOOLS)["function"]["name"], {key: values[key] for key in keys}


def turn(calls, content="", write=lambda arguments: arguments, **fields):
    written = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": write(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, **fields} | ({"tool_calls": written} if calls else {})


def as_rendered(name, calls):
    """What the template itself writes for a turn with these calls, without what opens and ends the turn."""
    tokenizer, base = with_own_tokens(name)
    support, form = tokenizer.template.tool_support, tokenizer.template.reasoning_format
    message = turn(calls, support.no_content)
    if support.takes_json_text:
        message = turn(calls, write=json.dumps)
    prompt = base.apply_chat_template([QUESTION], TOOLS, tokenize=False, add_generation_prompt=True)
    text = base.apply_chat_template([QUESTION, message], TOOLS, tokenize=False)
    opened = prompt.rstrip().endswith(form.open.strip())
    text = text[len(prompt) if form.answer_open else form.tags_start(prompt) :]
    if not form.answer_open:  # a past turn's empty reasoning is not how a new turn opens
        text = form.close * opened + text.rpartition(form.close)[2].lstrip("\n")
    ends = [at for end in base.convert_ids_to_tokens(list(tokenizer.end_ids)) if (at := text.rfind(end)) >= 0]
    return text[: max(ends, default=None)]


class Chat:
    """The backend alone, since the dialects know nothing of formats."""

    def __init__(self, name, **variables):
        self.tokenizer, self.base = with_own_tokens(name, **variables)
        self.session = Session(EpisodeSpec("e", "g", "train", {}, 0, 1.0, 4000), 10**6, print)

    def ask(self, reply, messages=(QUESTION,), tools=TOOLS, chunk=3, **fields):
        """Returns the choice, having checked that what was streamed is the start of it."""
        ids = self.base.encode(reply) if isinstance(reply, str) else reply
        sampler = ScriptedSampler(ids, chunk=chunk, max_context=10**5, vocab_size=self.tokenizer.size)
        request = ModelRequest("agent", "m", list(messages), toolset=Toolset(tools), **fields)
        self.streamed = []

        async def on_stream(index, call, reasoning, content):
            self.streamed.append((reasoning, content))

        [choice] = asyncio.run(
            SamplerBackend(sampler, self.tokenizer).complete(request, self.session, on_stream)
        )
        for reasoning, content in self.streamed:
            assert choice.call.reasoning.startswith(reasoning) and choice.content.startswith(content)
        return choice

    def demonstrate(self, message):
        """Returns the ids of a demonstrated reply, with no end token."""
        [(_, ids)] = encode_demonstration(self.tokenizer, [QUESTION | {"tools": TOOLS}, message])
        assert ids[-1] == (self.tokenizer.call_end_id if "tool_calls" in message else self.tokenizer.end_id)
        return ids[:-1]


def calls_of(choice):
    functions = [call["function"] for call in choice.call.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def exactly(calls):
    """Tells 1 from 1.0 and True, which `==` does not."""
    return json.dumps(calls, sort_keys=True)


def sent_back(choice):
    call = choice.call
    message = {"role": "assistant", "content": choice.content, "tool_calls": call.tool_calls}
    results = [
        {"role": "tool", "tool_call_id": made["id"], "content": f"Result {number}"}
        for number, made in enumerate(call.tool_calls)
    ]
    return [message | ({"reasoning_content": call.reasoning} if call.reasoning else {}), *results]


def most_calls(name):
    return 3 if with_own_tokens(name)[0].template.tool_format.parallel and "llama" not in name else 1


@pytest.mark.parametrize(("name", "format_name"), FAMILIES.items())
def test_the_format_comes_from_the_template(name, format_name):
    template = with_own_tokens(name)[0].template
    assert (template.tool_format.name, template.supports_tools) == (format_name, True)


@pytest.mark.parametrize(
    ("name", "format_name", "is_native", "thinking"),
    [
        ("qwen2_5", "Hermes JSON", True, "off"),
        ("qwen3", "Hermes JSON", True, "optional"),
        ("qwen3_thinking_2507", "Hermes JSON", True, "open"),
        ("llama3_1", "Llama 3 JSON", True, "off"),
        ("llama3_2", "Llama 3 JSON", True, "off"),
        ("llama3", "Hermes JSON", False, "off"),
        ("smollm2", "Hermes JSON", False, "off"),
        ("qwen3_coder", "Qwen XML", True, "off"),
    ],
)
def test_so_do_the_fallback_and_thinking(templated, name, format_name, is_native, thinking):
    template = templated(name)[0].template
    found = template.tool_format.name, template.supports_tools, template.thinking
    assert found == (format_name, is_native, thinking)


@pytest.mark.parametrize("name", TOOL_TEMPLATES)
def test_any_call_that_a_template_renders_reads_back_whole_and_streamed(name):
    chat, rng = Chat(name), random.Random(name)
    for _ in range(8):
        calls = [random_call(rng) for _ in range(rng.randint(1, most_calls(name)))]
        text = as_rendered(name, calls)
        choice = chat.ask(text, chunk=rng.choice([2, 7, 30]))
        assert (choice.content, exactly(calls_of(choice))) == ("", exactly(calls)), text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_call_is_content(name):
    call = ("look_up", {"text": "Oslo", "list": [1], "count": 12})
    tokenizer, text = with_own_tokens(name)[0], as_rendered(name, [call])
    parser = tokenizer.reply_parser([], TOOLS)
    answer = text.removeprefix(parser.reasoning_format.close)
    last_value = max(answer.rindex(value) + len(value) for value in ("Oslo", "[1]", "12"))
    for end in range(last_value + 1):
        content, calls = parser.split_calls(answer[:end])
        assert (calls, content) == ([], answer[:end])
    assert parser.find_unread_call(answer[:last_value]) and not parser.find_unread_call(answer)


@pytest.mark.parametrize("name", FAMILIES)
def test_streamed_text_is_always_the_start_of_the_final_reply(name):
    tokenizer, rng = with_own_tokens(name)[0], random.Random(0)
    parser = tokenizer.reply_parser([], TOOLS)
    form, call = parser.reasoning_format, as_rendered(name, [("look_up", {})])
    pieces = [form.open, form.close, form.answer_open, form.preamble_open, call, call[:15], *"<[ \nx"]
    for _ in range(60):
        parser.thinking = rng.choice(["off", "optional", "open"])
        text = "".join(rng.choices(pieces, k=5))
        reasoning, answer = parser.split_thinking(text)
        content, _ = parser.split_calls(answer)
        for end in range(len(text) + 1):
            thought, said = parser.stable_prefix(text[:end])
            assert reasoning.startswith(thought) and content.startswith(said), (text, end)
            assert not said or thought == reasoning, (text, end)


@pytest.mark.parametrize("name", TOOL_TEMPLATES)
def test_a_demonstration_reads_back_as_what_it_says(name):
    chat, call = Chat(name), ("look_up", {"text": " 12\n", "on": True})
    thinks = chat.tokenizer.template.thinking != "off"
    cases = [([call], "", ""), ([], "It is.", ""), ([call], "", "Hm."), ([], "It is.", "Hm.")]
    cases += [([call], "Let me see.", "Hm.")] * ("llama" not in name)
    for calls, content, reasoning in cases:
        message = turn(calls, content, **({"reasoning_content": reasoning} if reasoning else {}))
        choice = chat.ask(chat.demonstrate(message), chunk=20)
        read = (calls_of(choice), choice.content.strip(), choice.call.reasoning)
        assert read == (calls, content, reasoning * thinks), choice.call.reply


@pytest.mark.parametrize(
    ("name", "message", "fix"),
    [
        ("llama3_1", turn([("look_up", {})], "Let me see."), "remove the text"),
        ("gptoss", turn([("look_up", {})] * 2), "its own message"),
        ("qwen3_coder", turn([("look_up", {"text": 1})]), "schemas fit the arguments"),
        ("qwen3", turn([("look_up", "{")]), "no JSON object"),
    ],
)
def test_a_demonstration_that_would_read_back_as_something_else_is_refused(name, message, fix):
    with pytest.raises(DataError, match=fix):
        Chat(name).demonstrate(message)


@pytest.mark.parametrize("name", [*TOOL_TEMPLATES, "smollm2"])
def test_a_turn_that_is_sent_back_keeps_its_sampled_ids(name):
    chat = Chat(name)
    [a, b, ab] = chat.base.convert_tokens_to_ids(["a", "b", "ab"])
    calls = [("look_up", {"text": "ab", "count": 1})] * min(2, most_calls(name))
    content = "" if "llama" in name else "Let me see."
    ids = chat.demonstrate(turn(calls, content, reasoning_content="Think about it."))
    ids = [part for token in ids for part in ([a, b] if token == ab else [token])]  # no tokenizer's choice
    first = chat.ask(ids, chunk=50)
    second = chat.ask("", [QUESTION, *sent_back(first)]).call.prompt_ids
    prompt, sampled = chat.base.decode(second), chat.base.decode(ids)
    assert [prompt.count(f"Result {number}") for number in range(len(calls))] == [1] * len(calls)
    shared = [*first.call.prompt_ids, *ids]
    assert (second[: len(shared)] == shared) == (name not in DROP_EARLIER_REASONING)
    answer = chat.tokenizer.reply_parser(first.call.prompt_ids, TOOLS).split_thinking(sampled)[1]
    start = next(at for at in range(len(ids)) if chat.base.decode(ids[at:]) == answer)
    assert str(ids[start:])[1:-1] in str(second)


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_from_elsewhere_get_the_templates_own_prompt(name):
    chat, calls = Chat(name), [("look_up", {"text": "Köln", "on": True})]
    support = chat.tokenizer.template.tool_support
    result = {"role": "tool", "tool_call_id": "000000000", "content": "Mild"}
    prompt = chat.ask("", [QUESTION, turn(calls, write=json.dumps), result]).call.prompt_ids
    write = (lambda given: json.dumps(given, ensure_ascii=False)) if support.takes_json_text else dict
    messages = [QUESTION, turn(calls, support.no_content, write), result | {"name": "look_up"}]
    expected = chat.base.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)
    if support.lists_tools:
        assert chat.base.decode(prompt) == expected
    else:
        listed, question, rest = chat.base.decode(prompt).partition(QUESTION["content"])
        assert rest == expected.partition(question)[2]
        assert json.dumps(TOOLS[0]["function"]) in listed and support.format.before_calls in listed


@pytest.mark.parametrize("name", TOOL_TEMPLATES)
def test_nothing_in_an_untidy_history_is_refused_or_dropped(name):
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    calls = [("look_up", '{"text": "First"}'), ("look_up", '{"text": "Broken')]
    messages = [
        {"role": "system", "content": "Order one"},
        {"role": "system", "content": "Order two"},
        QUESTION,
        turn(calls, "" if "llama" in name else "Let me see.", reasoning_content="Hm."),
        {"role": "tool", "tool_call_id": "000000001", "content": "Result two"},
        {"role": "tool", "tool_call_id": "000000000", "content": "Result one"},
        {"role": "system", "content": "Order three"},
        turn([], "It is."),
        {"role": "tool", "tool_call_id": "lost", "content": "Result three"},
    ]
    chat = Chat(name)
    prompt = chat.base.decode(chat.ask("", messages, tools).call.prompt_ids)
    for texts in (
        ["Order one", "Order two", "Order three"],
        ["First", "Result one", "Result two", "Result three"],
    ):
        assert [prompt.count(text) for text in texts] == [1] * len(texts)
        assert sorted(texts, key=prompt.index) == texts
    assert "Broken" in prompt and messages[3]["content"] in prompt


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Let me add.<|end|><|start|>assistant<|channel|>final<|message|>3",
        ),
        ("gemma4", "<|channel>thought\nLet me add.\n<channel|>3"),
        ("mistral_medium_3_5", "[THINK]Let me add.[/THINK]3"),
        ("muse_spark", " to=self<|message|>Let me add.<|eom|><|start|>assistant to=user<|message|>3"),
    ],
)
def test_reasoning_in_other_tags_than_think_never_stays_in_the_content(name, text):
    chat = Chat(name)
    choice = chat.ask(text, tools=[], chunk=1, keeps_thinking=True)
    assert (choice.call.reasoning, choice.content) == ("Let me add.", "3") == chat.streamed[-1]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.look_up <|constrain|>json",
        "<|channel|>analysis to=functions.look_up code",
        " to=functions.look_up<|channel|>commentary",
    ],
)
def test_harmony_calls_are_read_as_the_model_writes_them(header):
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    choice = Chat("gptoss").ask(f'{preamble}{header}<|message|>{{"count":1}}')
    assert (choice.content, calls_of(choice)) == ("One moment.", [("look_up", {"count": 1})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "integer"}, "seven", "seven"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"$ref": "#/properties/x/$defs/a%20code", "$defs": {"a code": {"type": "string"}}}, "12", "12"),
        ({"$ref": "#/properties/x/kinds/0", "kinds": [{"type": "string"}]}, "12", "12"),
        ({"$ref": "#/properties/x/kinds/1", "kinds": [{"type": "string"}]}, "12", 12),
        ({}, "007", "007"),
        ({}, '"quoted"', '"quoted"'),
        ({}, "{'a': True}", {"a": True}),
    ],
)
def test_a_tagged_argument_has_its_schemas_type(schema, text, value):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert exactly(calls_of(Chat("qwen3_coder").ask(reply, tools=tools))) == exactly([("f", {"x": value})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (
            {"type": "string"},
            '<![CDATA[</param></function><param name="y">]]>',
            '</param></function><param name="y">',
        ),
        ({"type": "string"}, "\n<![CDATA[ a ]]>\n", " a "),
        ({"type": "string"}, "a < b &amp; c", "a < b &amp; c"),
        ({}, "<![CDATA[[1,\n2]]]>", "[1,\n2]"),
        ({"type": "array"}, "<![CDATA[[1,\n2]]]>", [1, 2]),
    ],
)
def test_a_cdata_section_holds_any_text(schema, text, value):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    reply = f'<function name="f">\n  <param name="x">{text}</param>\n</function>'
    assert exactly(calls_of(Chat("minicpm5").ask(reply, tools=tools))) == exactly([("f", {"x": value})])


@pytest.mark.parametrize("listed", ["[]", '["look_up"]', '[{"name": "look_up"}, {"id": "abcdefghi"}]', "{}"])
def test_a_list_that_is_not_all_calls_is_content(listed):
    choice = Chat("mistral_nemo").ask(f"[TOOL_CALLS]{listed}")
    assert (choice.content, calls_of(choice)) == (f"[TOOL_CALLS]{listed}", [])


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3"])
def test_results_repeat_the_call_ids_that_the_prompt_shows(name):
    def result_ids(history):
        prompt = chat.base.decode(chat.ask("", [QUESTION, *history]).call.prompt_ids)
        return prompt, re.findall(r'"call_id": "(\w+)"', prompt)

    chat, inner = Chat(name), {"options": {"name": "look_up", "id": "notacall1"}}
    calls = [{"id": "Ab3dEf6h9"}, {}, {"id": "short"}, {"id": "zzzzzzzzz"}]
    reply = "[TOOL_CALLS] " + json.dumps([call | {"arguments": inner, "name": "look_up"} for call in calls])
    first = chat.ask(reply)
    assert calls_of(first) == [("look_up", inner)] * 4
    prompt, ids = result_ids(sent_back(first))
    assert reply in prompt and ids == ["Ab3dEf6h9", "000000001", "000000002", "zzzzzzzzz"]

    result = {"role": "tool", "tool_call_id": "000000000", "content": "Mild"}
    prompt, [call_id] = result_ids([turn([("look_up", "{}")], "Let me see."), result])
    assert "Let me see." in prompt and f'"id": "{call_id}"' in prompt


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_keeps_the_system_message_and_may_be_interrupted(name):
    chat, opening = Chat(name), [{"role": "system", "content": "Order one"}, QUESTION]
    first = chat.ask(as_rendered(name, [("look_up", {})]), opening)
    loop = [*opening, *sent_back(first)]
    for messages in (loop, [*loop, {"role": "user", "content": "Stop there."}]):
        prompt = chat.base.decode(chat.ask("", messages).call.prompt_ids)
        assert all(prompt.count(said["content"]) == 1 for said in messages if said["role"] != "assistant")
    if chat.tokenizer.template.tool_support.drops_system:
        shared = list(first.call.prompt_ids)
        assert list(chat.ask("", loop).call.prompt_ids[: len(shared)]) == shared


def test_a_call_is_read_when_its_closing_tag_is_a_stop_string():
    call = ("look_up", {"count": 1})
    choice = Chat("glm4moe").ask(as_rendered("glm4moe", [call] * 2), stop=("</tool_call>",))
    assert (choice.content, calls_of(choice)) == ("", [call])


def test_the_prompt_of_each_request_says_whether_reasoning_is_open():
    chat = Chat("qwen3_5_think")
    for thinks, read in [(True, ("No.", "")), (False, ("", "No.")), (True, ("No.", ""))]:
        choice = chat.ask("No.", template_variables={"enable_thinking": thinks})
        assert (choice.call.reasoning, choice.content) == read
    assert "enable_thinking" in chat.tokenizer.template.settable_variables
    with pytest.raises(ClientError, match="'chat_template' is no template variable"):
        chat.ask("No.", template_variables={"chat_template": "mine"})

    chat = Chat("gemma4_v5", enable_thinking=True)  # it opens the block only after a tool's result
    first = chat.ask(as_rendered("gemma4_v5", [("look_up", {})]))
    second = chat.ask("Hm.<channel|>No.", [QUESTION, *sent_back(first)])
    assert (second.call.reasoning, second.content) == ("Hm.", "No.")


@pytest.mark.parametrize(
    ("name", "is_merged"), [("qwen3_5_think", True), ("deepseek_r1_distill", True), ("qwen3", False)]
)
def test_a_later_system_message_is_merged_only_where_the_template_needs_it(name, is_merged):
    chat, reply = Chat(name), turn([], "It is.")
    one, two, both = ({"role": "system", "content": text} for text in ("One", "Two", "One\n\nTwo"))
    messages = [one, QUESTION, reply, two, QUESTION]
    expected = [both, QUESTION, reply, QUESTION] if is_merged else messages
    assert chat.ask("", messages, []).call.prompt_ids == chat.base.apply_chat_template(
        expected, add_generation_prompt=True, return_dict=False
    )


def test_a_template_that_leaves_calls_to_the_content_has_its_format_in_the_vocabulary():
    base = tiny_tokenizer()
    base.add_special_tokens({"extra_special_tokens": ["<|tool_call_start|>", "<|tool_call_end|>"]})
    base.bos_token = "<|im_start|>"
    chat = Chat("lfm2")
    chat.tokenizer, chat.base = ChatTokenizer(base, {}, template_source("lfm2")), base
    first = chat.ask('<|tool_call_start|>[look_up(text="Oslo")]<|tool_call_end|>One moment.')
    assert (first.content, calls_of(first)) == ("One moment.", [("look_up", {"text": "Oslo"})])
    prompt = base.decode(chat.ask("", [QUESTION, *sent_back(first)]).call.prompt_ids)
    assert first.call.reply in prompt and "<|tool_list_start|>" in prompt


def test_an_unknown_format_fails_on_our_side_and_only_when_tools_are_offered():
    async def ask():
        tokenizer = ChatTokenizer(tiny_tokenizer(), {}, UNKNOWN_CALLS)
        backend, session = SamplerBackend(ScriptedSampler(), tokenizer), Chat("smollm2").session
        await backend.complete(ModelRequest("agent", "m", [QUESTION]), session)
        with pytest.raises(ServerError, match="RUN probe WITH"):
            await backend.complete(ModelRequest("agent", "m", [QUESTION], toolset=Toolset(TOOLS)), session)
        raise await backend.failure()

    with pytest.raises(RunError, match=r"model\.chat_template"):
        asyncio.run(ask())


def test_a_schema_that_breaks_the_template_is_shown_more_plainly_or_is_our_failure():
    def offer(schema):
        function = {"name": "f", "parameters": {"properties": {"x": schema}}}
        return chat.ask("", tools=[{"type": "function", "function": function}]).call.prompt_ids

    chat = Chat("gptoss")
    assert "default: 1" in chat.base.decode(offer({"type": "integer", "enum": [1, 2], "default": 1}))
    with pytest.raises(ServerError, match="cannot show these tools"):
        offer({"type": "string", "description": 1})


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_under_the_fallback_the_template_trims_and_pads_a_turn_like_any_other(name):
    chat, text = Chat(name), f" {as_rendered('qwen2_5', [('look_up', {})])}\n"
    prompt = chat.base.decode(chat.ask("", [QUESTION, *sent_back(chat.ask(text))]).call.prompt_ids)
    result = {"role": "user", "content": "<tool_response>\nResult 0\n</tool_response>"}
    messages = [QUESTION, turn([], text), result]
    expected = chat.base.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert prompt.partition(QUESTION["content"])[2] == expected.partition(QUESTION["content"])[2]
