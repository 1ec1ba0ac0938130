"""An episode from the gateway to each place that it goes: whole, and at a size linear in its turns."""

import copy
import dataclasses
import json
import pickle
import random
from collections import Counter

import pytest
from support.dashboards import read_group
from support.groups import configure
from support.models import tiny_tokenizer
from support.processes import async_test

from etude.gateway import ChatTokenizer
from etude.gateway.chat import text_encoder
from etude.records import Episode, EpisodeView, PackedView
from etude.runtime.model_process import protocol
from etude.runtime.model_process.protocol import RequestPacker, RequestUnpacker
from etude.store.episodes import as_json
from etude.store.run_folder import RunFolder
from etude.training.batching import split_into_mini_batches

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks. " * 99}}]


def text(rng, length):
    return "".join(rng.choices("abcd  é\n", k=length))


def episode_of(calls):
    for call in calls:
        call.advantage = 1.0
    return Episode("episode", "group", "train", {}, calls=calls)


def folder_with(episode, path):
    folder = RunFolder(path)
    path.mkdir()
    folder.rewind(None, {}, {})
    folder.episodes.put(1, "train", "rl", [episode])
    return folder


async def branching_episode(serve, tokenizer, seed):
    """The agent goes on from any earlier call, repeats it, cuts it short or rewrites one of its messages."""
    rng, histories, sent = random.Random(seed), [[]], []
    async with serve(lambda _: rng.choices(range(2, 60), k=5), tokenizer=tokenizer, max_context=10**5) as s:
        for _ in range(20):
            messages = copy.deepcopy(rng.choice(histories))
            messages = messages[: rng.choice([None, None, rng.randint(0, len(messages))])]
            if messages and rng.random() < 0.2:
                rng.choice(messages)["content"] += "!"
            messages = rng.choice([[*messages, {"role": "user", "content": text(rng, 9)}]] * 4 + sent[-1:])
            n, offered = rng.choice([1, 1, 2]), rng.choice([{}, {"tools": TOOLS}])
            reply = await s.chat(messages=messages, n=n, **offered)
            histories.append([*messages, {"role": "assistant", "content": reply.choices[0].message.content}])
            sent += [messages] * n
    return episode_of(s.session.calls), sent, s.sampler.requests


@pytest.mark.parametrize("seed", range(3))
@async_test
async def test_what_is_read_back_is_what_the_agent_sent(serve, templated, tmp_path, monkeypatch, seed):
    tokenizer, reference = templated("qwen3", enable_thinking=False)  # it rewrites each prompt's end
    episode, sent, requests = await branching_episode(serve, tokenizer, seed)
    prompts = [
        reference.apply_chat_template(
            messages, call.tools or None, add_generation_prompt=True, enable_thinking=False
        )["input_ids"]
        for messages, call in zip(sent, episode.calls, strict=True)
    ]

    monkeypatch.setattr(protocol, "_PROMPT_TOKENS_KEPT", 3000)
    packed, unpacker = list(map(RequestPacker().pack, requests)), RequestUnpacker()
    assert 1 < sum(request.is_first for request in packed) < len(packed) / 2
    assert [unpacker.unpack(pickle.loads(pickle.dumps(each))).prompt_ids for each in packed] == prompts

    (batch,) = pickle.loads(pickle.dumps(split_into_mini_batches([[episode]], configure())))
    assert [example.prompt_ids for example in batch.examples] == prompts

    folder = folder_with(episode, tmp_path / "run")
    folder.inbox.append(episode, 0)
    (stored,), queued = folder.episodes.read(), folder.inbox.read(0, 1)[1]
    folder.inbox.close()
    assert stored == queued == episode
    printed = json.loads(as_json(stored))["calls"]
    assert [call["messages"] for call in printed] == sent
    assert [call["prompt_ids"] for call in printed] == prompts
    assert [call["tools"] for call in printed] == [call.tools for call in episode.calls]
    (shown,) = read_group(folder.path, 1, "group")
    assert [call["prompt_tokens"] for call in shown["calls"]] == list(map(len, prompts))


@async_test
async def test_a_scorer_gets_plain_lists_that_it_may_change(serve, tokenizer):
    episode, sent, _ = await branching_episode(serve, tokenizer, 0)
    view = pickle.loads(pickle.dumps(PackedView(episode)))
    assert type(view) is EpisodeView
    assert [call["messages"] for call in json.loads(json.dumps(dataclasses.asdict(view)))["calls"]] == sent
    for call, messages in zip(view.calls, sent, strict=True):
        assert call.messages == messages
        call.messages[0]["content"] = "changed"
        call.messages.append({})


async def sizes(serve, template, turns, path, monkeypatch):
    tokenizer, counts = ChatTokenizer(tiny_tokenizer(), {"enable_thinking": False}, template), Counter()
    encoder = tokenizer._encoder
    encoder.cuts_text = False  # as for SentencePiece
    tokenize = encoder._tokenize

    def counting(texts):
        counts["tokenized"] += sum(map(len, texts))
        return tokenize(texts)

    monkeypatch.setattr(encoder, "_tokenize", counting)
    rng, messages = random.Random(0), []
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    async with serve((call, "Seen.") * turns, tokenizer=tokenizer, max_context=10**6, max_tokens=99) as s:
        for _ in range(turns):
            role = "tool" if messages and messages[-1].get("tool_calls") else "user"
            messages.append({"role": role, "content": text(rng, 900)})
            _, reply = await s.post(json={"model": "solver", "messages": messages, "tools": TOOLS})
            messages.append(reply["choices"][0]["message"])
        counts["held for tokenizing"] = len(pickle.dumps(s.session.encoded))
    assert sum(bool(call.tool_calls) for call in s.session.calls) == turns / 2
    episode, packer = episode_of(s.session.calls), RequestPacker()
    folder = folder_with(episode, path)
    folder.inbox.append(episode, 0)
    folder.inbox.close()
    return counts | Counter(
        held=len(pickle.dumps(episode)),
        held_after_reading=len(pickle.dumps(list(folder.episodes.read()))),
        to_sampler=sum(len(pickle.dumps(packer.pack(request))) for request in s.sampler.requests),
        to_scorer=len(pickle.dumps(PackedView(episode))),
        to_learner=len(pickle.dumps(split_into_mini_batches([[episode]], configure()))),
        stored=folder.episodes.path.stat().st_size,
        queued=folder.inbox.path.stat().st_size,
        to_dashboard=len(json.dumps(read_group(path, 1, "group"))),
    )


@async_test
async def test_ten_times_the_turns_take_ten_times_the_room(serve, qwen3_template, tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoder, "_PASSAGE_CACHE_CHARS", 0)  # as when other episodes crowd it
    short, long = [await sizes(serve, qwen3_template, n, tmp_path / str(n), monkeypatch) for n in (8, 80)]
    assert {name: long[name] / short[name] for name in long if long[name] > 11 * short[name]} == {}
