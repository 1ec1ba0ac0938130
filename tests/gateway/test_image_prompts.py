"""The ids that a conversation with images becomes, and where its images stand among them."""

import asyncio
import json
import pickle

import pytest
from openai import BadRequestError
from support.processes import async_test
from support.samplers import ScriptedSampler
from support.vision import (
    VISION_FAMILIES,
    content,
    encode_chat,
    image_processor,
    own_inputs,
    picture,
    user,
    vision_folder,
    vision_tokenizer,
)

from etude.data.conversations import Turn
from etude.data.images import read_image
from etude.gateway import ChatTokenizer, SamplerBackend
from etude.model.image_processor import ImageProcessor
from etude.runtime.model_process.protocol import RequestPacker, RequestUnpacker
from etude.sampler.protocol import SampleRequest
from etude.store.calls import pack_calls, unpack_calls

A, B, TALL = picture(1), picture(2), picture(3, 8, 28)
CHAT = [user(A, "What? "), {"role": "assistant", "content": "ok"}, user("And\n", TALL, B, " here?")]


def call(name):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}


def assert_spans(family, ids, images, urls):
    assert [(image.url, image.digest) for image in images] == [(url, read_image(url).digest) for url in urls]
    for image in images:
        file = read_image(image.url)
        assert ids[image.start : image.stop] == image_processor(family).expand(file.width, file.height).span


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_ids_are_those_of_the_models_own_template_and_processor(family):
    ids, images = encode_chat(family, CHAT)
    assert ids == own_inputs(family, CHAT)["input_ids"][0].tolist()
    assert_spans(family, ids, images, [A, TALL, B])
    reply = {"role": "assistant", "content": "a cat"}
    prompt_ids, reply_ids, shown = vision_tokenizer(family).encode_turn(Turn(CHAT, reply, []))
    assert (prompt_ids, shown) == (ids, images)
    assert vision_tokenizer(family).decode(reply_ids).strip() == "a cat"


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_tools_images_follow_their_calls_order_and_keep_their_text(family):
    messages = [
        user("Look."),
        {"role": "assistant", "content": "", "tool_calls": [call("first"), call("second")]},
        {"role": "tool", "tool_call_id": "second", "content": content(B, "two")},
        {"role": "tool", "tool_call_id": "first", "content": content("one", TALL)},
    ]
    ids, images = encode_chat(family, messages)
    assert_spans(family, ids, images, [TALL, B])
    text = vision_tokenizer(family).decode_all
    assert "one" in text(ids[: images[0].start]) and "two" in text(ids[images[1].stop :])
    if family.startswith("qwen"):
        assert text(ids[: images[0].start]).endswith("<tool_response>\none<|vision_start|>")


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_a_placeholder_in_the_users_text_is_no_image(family):
    placeholder = image_processor(family).placeholder
    ids, images = encode_chat(family, [user(f"a{placeholder}b", A, f"c{placeholder}d")])
    assert_spans(family, ids, images, [A])
    text = vision_tokenizer(family).decode_all
    assert f"a{placeholder}b" in text(ids[: images[0].start])
    assert f"c{placeholder}d" in text(ids[images[0].stop :])


@async_test
async def test_a_call_keeps_its_images_in_the_store_and_has_a_seed_of_their_own(serve):
    seeds = []
    for url in (A, B):
        async with serve(tokenizer=vision_tokenizer("qwen3_vl")) as s:
            await s.chat(content(url, "What?"))
            await s.chat(content(url, "What?", TALL, url))
        seeds.append(s.sampler.requests[0].seed)
    assert seeds[0] != seeds[1]
    assert [r.images for r in s.sampler.requests] == [call.images for call in s.session.calls]
    stored = json.loads(json.dumps(list(pack_calls(s.session.calls)), default=list))
    assert [call.images for call in unpack_calls(stored)] == [call.images for call in s.session.calls]
    assert [image.url for image in s.session.calls[1].images] == [B, TALL, B]


@async_test
async def test_a_text_model_or_an_impossible_shape_is_the_requests_fault(serve, model_dir):
    text_only = ChatTokenizer.load(str(model_dir), {}, images=ImageProcessor(str(model_dir)))
    for tokenizer, url, said in (
        (text_only, A, "reads text only"),
        (vision_tokenizer("qwen3_vl"), picture(0, 900, 2), "refuses an image of 900 x 2 pixels"),
    ):
        async with serve(tokenizer=tokenizer) as s:
            with pytest.raises(BadRequestError, match=said):
                await s.chat(content(url))
        assert s.session.client_error and not s.session.server_error


@pytest.mark.parametrize(
    ("kwargs", "template", "said"),
    [
        ({"do_image_spliting": False}, None, "model.image_kwargs sets 'do_image_spliting'"),
        ({"size": {"widest": 3}}, None, "The image processor of .* does not work"),
        (
            {},
            "{{ messages[-1].content }}<|im_end|>",
            "The chat template shows 1 images for a conversation's 2",
        ),
    ],
)
@async_test
async def test_what_the_run_cannot_do_with_images_stops_it_and_is_not_charged(serve, kwargs, template, said):
    folder = str(vision_folder("smolvlm"))
    tokenizer = ChatTokenizer.load(
        folder, {}, template=template, images=ImageProcessor(folder, kwargs=kwargs)
    )
    async with serve(backend=(backend := SamplerBackend(ScriptedSampler(), tokenizer))) as s:
        with pytest.raises(BadRequestError, match=said):
            await s.chat(messages=[user(A), {"role": "assistant", "content": "ok"}, user(B)])
        assert "image" in str(await asyncio.wait_for(backend.failure(), 60))
    assert s.session.server_error and not s.session.client_error


def test_an_image_goes_to_the_model_process_once():
    large = picture(0, 200, 200)
    chats = [[user(large, "?" * turn)] for turn in range(1, 4)]
    requests = [
        SampleRequest(ids, 1, 1.0, 0, images=images)
        for ids, images in (encode_chat("gemma3", c) for c in chats)
    ]
    packed = [pickle.dumps(one) for one in map(RequestPacker().pack, requests)]
    assert len(large) < sum(map(len, packed)) < 1.1 * len(large)
    assert list(map(RequestUnpacker().unpack, map(pickle.loads, packed))) == requests
