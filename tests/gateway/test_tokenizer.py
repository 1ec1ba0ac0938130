import pytest
from support.demonstrations import encode_demonstration
from support.models import CHAT_TEMPLATE, END_ID, tiny_tokenizer
from support.processes import async_test
from tokenizers import processors

from etude.errors import ConfigError, DataError
from etude.gateway import ChatTokenizer
from etude.gateway.chat.conversation import Conversation

DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "one?"},
    {"role": "assistant", "content": "abcd"},
    {"role": "user", "content": "two?"},
    {"role": "assistant", "content": "second reply"},
]
THINKING = [DIALOGUE[1], {"role": "assistant", "content": "<think>\nhmm\n</think>\n\nyes"}]


async def encode(tokenizer, messages):
    return list((await tokenizer.encode_conversation(Conversation(messages))).ids)


def with_template(template, **template_kwargs):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return ChatTokenizer(tokenizer, template_kwargs)


@pytest.mark.parametrize("kind", ["plain", "qwen3 without thinking", "opening not kept in history"])
@async_test
async def test_a_demonstration_is_what_the_model_would_sample(kind, reference, qwen3_template):
    tokenizer = {
        "plain": lambda: with_template(CHAT_TEMPLATE),
        "qwen3 without thinking": lambda: with_template(qwen3_template, enable_thinking=False),
        "opening not kept in history": lambda: with_template(CHAT_TEMPLATE.replace("assistant\n", "me: ")),
    }[kind]()
    assert encode_demonstration(tokenizer, DIALOGUE) == [
        (await encode(tokenizer, DIALOGUE[:2]), [*reference.encode("abcd"), END_ID]),
        (await encode(tokenizer, DIALOGUE[:4]), [*reference.encode("second reply"), END_ID]),
    ]


def test_thinking_is_learned_when_on_and_refused_when_off(reference, qwen3_template):
    history = [*THINKING, *DIALOGUE[3:]]
    (_, first_reply), (second_prompt, _) = encode_demonstration(with_template(qwen3_template), history)
    assert reference.decode(first_reply) == THINKING[1]["content"] + "<|im_end|>"
    assert "hmm" not in reference.decode(second_prompt)
    with pytest.raises(DataError, match="thinking"):
        encode_demonstration(with_template(qwen3_template, enable_thinking=False), THINKING)


def test_a_reply_ends_in_the_templates_end_token_not_the_tokenizers():
    base = tiny_tokenizer()
    base.add_special_tokens({"eos_token": "<|endoftext|>"})
    assert encode_demonstration(ChatTokenizer(base, {}), DIALOGUE)[0][1][-1] == END_ID != base.eos_token_id


@pytest.mark.parametrize(
    "messages", [None, [], DIALOGUE[2:], [{"role": "user", "content": "\ud800"}, DIALOGUE[2]]], ids=ascii
)
def test_a_broken_demonstration_is_a_data_error(tokenizer, messages):
    with pytest.raises(DataError):
        encode_demonstration(tokenizer, messages)


@async_test
async def test_a_plain_prompt_gets_one_start_token():
    base = tiny_tokenizer()
    base.bos_token = "<|im_start|>"
    base.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer = ChatTokenizer(base, {})
    assert (
        await tokenizer.encode_text("x") == await tokenizer.encode_text("<|im_start|>x") == base.encode("x")
    )
    assert await encode(tokenizer, DIALOGUE) == await encode(with_template(CHAT_TEMPLATE), DIALOGUE)


@async_test
async def test_saving_keeps_the_template_and_not_the_runs_variables(tmp_path, qwen3_template, reference):
    with_template(qwen3_template, enable_thinking=False).save(tmp_path)
    loaded = ChatTokenizer.load(str(tmp_path), {})
    assert reference.decode(await encode(loaded, DIALOGUE[:2])).endswith("<|im_start|>assistant\n")
    assert (tmp_path / "chat_template.jinja").read_text() == qwen3_template


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_missing_model_names_the_setting(tmp_path, name):
    with pytest.raises(ConfigError, match=r"model\.path"):
        ChatTokenizer.load(str(tmp_path / name), {})


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        (None, {}, "no chat template"),
        ("{% for %}", {}, "template failed"),
        ("fixed text", {}, "leaves out"),
        (CHAT_TEMPLATE, {"tokenize": True}, "chat_template_kwargs"),
    ],
)
def test_a_missing_or_broken_template_is_a_config_error(template, variables, message):
    with pytest.raises(ConfigError, match=message):
        with_template(template, **variables)


def test_a_variable_that_the_template_never_reads_is_reported(caplog, qwen3_template):
    with_template(qwen3_template, enable_thinking=False, enable_thinkng=False)
    assert [record.args for record in caplog.records] == [("enable_thinkng",)]


@pytest.mark.parametrize("turns", [1, 100])
@async_test
async def test_repeated_messages_give_the_same_ids_in_a_fresh_list(reference, turns):
    tokenizer, messages = with_template(CHAT_TEMPLATE), DIALOGUE[1:3] * turns
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for _ in range(3):
        ids = await encode(tokenizer, messages)
        assert ids == expected
        ids.clear()


@async_test
async def test_a_template_that_reads_the_clock_is_rendered_each_time():
    tokenizer = with_template("{{ strftime_now('%S.%f') }}" + CHAT_TEMPLATE)
    assert await encode(tokenizer, DIALOGUE) != await encode(tokenizer, DIALOGUE)
