"""A mixture's routing, on its way from the real sampler to the recorded call."""

import dataclasses
import pickle

from support.families import save_tiny_family
from support.policies import run_requests
from support.processes import async_test
from support.vision import content, picture, vision_folder, vision_tokenizer

from etude.gateway import SamplerBackend
from etude.records import ROUTING
from etude.runtime.model_process.loading import load_parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.sampler.protocol import SampleRequest


class InProcess:
    def __init__(self, parts):
        self.sampler, self.version = parts.sampler, 0
        self.max_context, self.vocab_size = parts.info.max_context, parts.info.vocab_size
        self.requests, self.routing_bytes = [], 0

    async def sample(self, request):
        self.requests.append(request)
        self.sampler.add(0, request)
        try:
            while self.sampler.busy:
                for _, piece in self.sampler.step():
                    self.routing_bytes += len(piece.token_values[ROUTING])
                    yield piece
        finally:
            self.sampler.cancel(0)


@async_test
async def test_a_reply_that_a_stop_string_cuts_keeps_its_routing(serve, tokenizer, tmp_path):
    folder = save_tiny_family(tmp_path, "qwen3_moe")
    parts = load_parts(LoadRequest(str(folder), "cpu", None, trainable=False), lambda: None)
    sampler = InProcess(parts)
    async with serve(backend=SamplerBackend(sampler, tokenizer), temperature=1.0, max_tokens=400) as s:
        await s.chat(stop=["e", "t", "7"])
        (call,) = s.session.calls
    assert call.finish_reason == "stop"
    count, (request,) = len(call.completion_ids), sampler.requests
    (whole,) = run_requests(parts.sampler, [SampleRequest(call.prompt_ids, count + 1, 1.0, request.seed)])
    assert 1 < count < len(whole.ids)
    assert whole.ids[:count] == call.completion_ids
    token_bytes = 2 * 2  # layers, and experts chosen in each
    needed = (len(call.prompt_ids) + count - 1) * token_bytes
    assert len(call.token_values[ROUTING]) >= needed
    assert call.token_values[ROUTING][:needed] == whole.token_values[ROUTING][:needed]


@async_test
async def test_a_conversations_routing_is_sent_and_held_once(serve, tokenizer, tmp_path):
    folder = save_tiny_family(tmp_path, "qwen3_moe")
    parts = load_parts(LoadRequest(str(folder), "cpu", None, trainable=False), lambda: None)
    sampler, messages = InProcess(parts), []
    async with serve(backend=SamplerBackend(sampler, tokenizer), temperature=1.0, max_tokens=4) as s:
        for turn in range(12):
            messages += [{"role": "user", "content": f"Question {turn} " * 5}]
            reply = await s.chat(messages=messages, stop=["never"] * (turn % 2))  # which streams
            messages += [{"role": "assistant", "content": reply.choices[0].message.content}]
        for earlier in (messages[:-1], messages[:6]):  # the last prompt again, and a branch
            await s.chat(messages=earlier)
    for call, request in zip(s.session.calls, sampler.requests, strict=True):
        (whole,) = run_requests(parts.sampler, [dataclasses.replace(request, routing_from=0, stream=False)])
        assert call.token_values[ROUTING] == whole.token_values[ROUTING]
    routings = [call.token_values[ROUTING] for call in s.session.calls]
    longest = max(map(len, routings))
    assert sampler.routing_bytes < 1.2 * longest
    assert len(pickle.dumps(routings)) < 1.5 * longest


@async_test
async def test_a_prompt_with_another_image_has_routing_of_its_own(serve):
    folder = vision_folder("qwen3_5_moe")
    parts = load_parts(LoadRequest(str(folder), "cpu", None, trainable=False), lambda: None)
    sampler = InProcess(parts)
    async with serve(backend=SamplerBackend(sampler, vision_tokenizer("qwen3_5_moe")), max_tokens=1) as s:
        for seed in (1, 2):
            await s.chat(content(picture(seed), "What?"))
    first, second = (bytes(call.token_values[ROUTING]) for call in s.session.calls)
    (alone,) = run_requests(parts.sampler, [dataclasses.replace(sampler.requests[1], routing_from=0)])
    assert first != second == alone.token_values[ROUTING]
