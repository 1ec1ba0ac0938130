"""`etude infer`, as a real process with the real SDKs, against transformers' own `generate`."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import openai
import pytest
import transformers
from anthropic import Anthropic
from support.commands import invoke
from support.models import CHAT_TEMPLATE, save_tiny_model
from support.processes import async_test, is_alive, wait_until
from support.projects import descendants, find_processes

import etude

KEY = "the-key"
THINKING_TEMPLATE = CHAT_TEMPLATE + "{% if enable_thinking is false %}Be brief.{% endif %}"


@contextlib.contextmanager
def inferring(folder, *arguments, key=KEY, device="cpu"):
    (scratch := folder / "scratch").mkdir()
    environment = os.environ | {"ETUDE_API_KEY": key, "TMPDIR": str(scratch)}
    command = [sys.executable, "-m", "etude", "infer", *map(str, arguments), f"model.device={device}"]
    with (output := folder / "output.txt").open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=scratch)
    try:
        wait_until(lambda: "Ready" in output.read_text() or process.poll() is not None, 180)
        assert process.poll() is None, output.read_text()
        url = re.search(r"^URL: (\S+)", output.read_text(), re.MULTILINE)[1]
        key = key or re.search(r"^API key: (\S+)", output.read_text(), re.MULTILINE)[1]
        with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client:
            yield SimpleNamespace(process=process, url=url, client=client, output=output, scratch=scratch)
    finally:
        process.kill()
        process.wait()


def save_model(folder):
    save_tiny_model(folder)
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("infer")
    with inferring(folder, save_model(folder / "model")) as served:
        served.greedy = greedy_of(folder / "model")
        yield served


def greedy_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def greedy(messages, repetition_penalty=1.0, **variables):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", **variables
        )
        ids = model.generate(
            **inputs, do_sample=False, max_new_tokens=12, repetition_penalty=repetition_penalty
        )
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return greedy


def asking(text):
    return [{"role": "user", "content": text}]


def chat(served, text="Hello", **fields):
    create = served.client.chat.completions.with_raw_response.create
    raw = create(model="any", messages=asking(text), **{"max_tokens": 12} | fields)
    return raw.parse().choices[0].message.content, raw.headers.get("X-Etude-Overridden")


def test_each_sdk_gets_the_greedy_reply_of_transformers(served):
    expected = served.greedy(asking("Hello"))
    assert chat(served, temperature=0) == (expected, None)
    first = served.client.responses.create(model="any", input="Hello", temperature=0, max_output_tokens=12)
    assert (first.output_text, first.temperature) == (expected, 0)
    second = served.client.responses.create(
        model="any", input="More", previous_response_id=first.id, temperature=0, max_output_tokens=12
    )
    history = [*asking("Hello"), {"role": "assistant", "content": expected}, *asking("More")]
    assert second.output_text == served.greedy(history)
    fields = {"model": "any", "messages": asking("Hello"), "max_tokens": 12, "extra_body": {"temperature": 0}}
    with Anthropic(base_url=served.url, api_key=KEY) as client, client.messages.stream(**fields) as stream:
        assert "".join(stream.text_stream) == client.messages.create(**fields).content[0].text == expected


@async_test
async def test_64_clients_are_answered_at_once(served):
    """Each leaves its own stream open until all 64 have had a first token."""
    all_begun = asyncio.Barrier(64)

    async def ask(client, number):
        fields = {"temperature": 0, "max_tokens": 12, "stream": True}
        stream = await client.chat.completions.create(
            model="any", messages=asking(f"No. {number % 8}"), **fields
        )
        await all_begun.wait()
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key=KEY) as client:
        replies = await asyncio.gather(*(ask(client, number) for number in range(64)))
    assert replies == [served.greedy(asking(f"No. {number}")) for number in range(8)] * 8


@pytest.mark.gpu
@async_test
async def test_64_clients_on_a_gpu_get_the_likeliest_token_of_transformers_or_valid_json(tmp_path):
    folder = save_model(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}

    async def ask(client, number):
        messages = asking(f"No. {number}")
        fields = [{"temperature": 0, "logprobs": True}, {"response_format": schema}][number % 2]
        reply = await client.chat.completions.create(model="any", messages=messages, max_tokens=40, **fields)
        if number % 2:
            assert reply.choices[0].message.content.strip() in ('"yes"', '"no"')
            return
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        likeliest = model(**inputs).logits[0, -1].log_softmax(0).max().item()
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(likeliest, abs=0.15)

    with inferring(tmp_path, folder, device="cuda") as served:
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key=KEY) as client:
            await asyncio.gather(*(ask(client, number) for number in range(64)))
        assert "Triton kernels" in served.output.read_text()


def test_a_requests_own_sampling_settings_are_honoured(served):
    greedy = served.greedy(asking("Hello"))
    assert chat(served, seed=1) == chat(served, seed=1) != chat(served, seed=2)
    assert chat(served) != chat(served)
    for narrow in ({"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}):
        assert chat(served, extra_body=narrow) == (greedy, None)
    penalized = served.greedy(asking("Hello"), repetition_penalty=0.5)
    assert chat(served, temperature=0, extra_body={"repetition_penalty": 0.5})[0] == penalized != greedy
    brief = served.greedy(asking("Hello"), enable_thinking=False)
    for way in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
    ):
        assert chat(served, temperature=0, extra_body=way) == (brief, None) != (greedy, None)


@pytest.mark.parametrize("variable", ["chat_template", "messages", "tokenize", "unread"])
def test_a_request_sets_only_variables_that_the_template_reads(served, variable):
    reply = chat(served, temperature=0, extra_body={"chat_template_kwargs": {variable: "{{ 1 }}"}})
    assert reply == (served.greedy(asking("Hello")), "chat_template_kwargs")


@pytest.mark.parametrize(
    "fields", [{"temperature": -1}, {"top_p": 2}, {"top_k": 1.5}, {"repetition_penalty": 0}]
)
def test_a_setting_out_of_range_is_named(served, fields):
    with pytest.raises(openai.BadRequestError, match=f"'{next(iter(fields))}' must be"):
        chat(served, extra_body=fields)


def test_it_is_on_loopback_needs_its_key_and_takes_no_rewards(served):
    assert served.url.startswith("http://127.0.0.1:") and KEY not in served.output.read_text()
    with httpx.Client(base_url=served.url, trust_env=False) as http:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"x-api-key": "é".encode("latin-1")}):
            refusal = http.get("/v1/models", headers=headers)
            assert refusal.status_code == 401 and "ETUDE_API_KEY" in refusal.text
        assert http.post("/v1/events", headers={"x-api-key": KEY}, json={}).status_code == 404


def test_a_runs_checkpoint_is_served_as_it_was_trained_and_nothing_is_left(project, tmp_path):
    base = save_model(tmp_path / "base")
    settings = [f"model.path={base}", "model.chat_template_kwargs.enable_thinking=false", "model.lora_rank=2"]
    etude.train(project.config, [*settings, "train.steps=1", "train.lr=0.1"])
    assert invoke("export", project.run.path, tmp_path / "export").exit_code == 0
    trained, untrained = (
        greedy_of(f)(asking("Hello"), enable_thinking=False) for f in (tmp_path / "export", base)
    )
    files = {path: path.stat().st_mtime_ns for path in project.run.path.rglob("*")}
    with inferring(tmp_path, project.run.path, "--checkpoint", 1, key="") as served:
        assert chat(served, temperature=0)[0] == trained != untrained
        children = descendants(served.process.pid)
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(60) == 130
    wait_until(lambda: not any(map(is_alive, children)))
    assert files == {path: path.stat().st_mtime_ns for path in project.run.path.rglob("*")}
    assert not list(served.scratch.glob("etude-*"))


def test_it_ends_with_the_cause_when_its_model_process_dies(model_dir, tmp_path):
    with inferring(tmp_path, model_dir) as served:
        for process in find_processes(served.process.pid, "model_process"):
            process.kill()
        assert served.process.wait(60) == 1
    assert "The model process" in served.output.read_text() and list(served.scratch.glob("etude-*/run.log"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./nowhere"], "no config.json"),
        (["{model}", "--checkpoint", "best"], "not a run folder"),
        (["{model}", "train.lr=1"], "train"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(model_dir, arguments, words):
    done = invoke("infer", *(argument.format(model=model_dir) for argument in arguments))
    assert isinstance(done.exception, etude.ConfigError) and words in str(done.exception)
