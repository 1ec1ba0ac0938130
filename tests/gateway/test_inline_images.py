"""Images through each API's real SDK, up to the messages that a backend is given and that are recorded."""

import asyncio
import io
import json
import pickle
import threading

import anthropic
import openai
import PIL.Image
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from support.images import as_url, image_file, image_part, image_url, saved, text_part
from support.processes import async_test

from etude.data import images
from etude.data.images import image_urls
from etude.gateway import inline_images
from etude.gateway.inline_images import MAX_BODY_BYTES_WITH_IMAGES, MAX_IMAGES
from etude.gateway.listener import MAX_BODY_BYTES
from etude.gateway.request import Choice
from etude.records import Call

PHOTO, SCREEN = as_url(image_file(format="JPEG"), "image/jpeg"), image_url(1)
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CONVERSATION = [
    {"role": "user", "content": [text_part("Is "), image_part(PHOTO), text_part(" on screen?")]},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [image_part(SCREEN)]},
]


class Echo:
    """Records the messages that it is given, with no model."""

    model_name = "echo"

    async def complete(self, request, session, on_stream=None):
        call = Call(f"c{len(session.calls)}", request.role, request.messages, "Yes", "stop", 1.0, 8)
        call.tools = request.toolset.tools
        return [Choice(call, call.reply)]

    async def count_tokens(self, request, session):
        return len(image_urls(request.messages))


def input_image(url, **fields):
    return {"type": "input_image", "image_url": url, **fields}


def block(url):
    media_type, data = url.removeprefix("data:").split(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@async_test
async def test_every_api_gives_the_same_messages_with_each_image_held_once(serve):
    question = [text_part("I"), text_part("s "), text_part(""), None, text_part(" on screen?")]

    def asked(image):
        return user(*(part or image for part in question))

    turns = [
        asked(block(PHOTO.replace("jpeg", "png", 1))),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "1", "content": [block(SCREEN)]}),
    ]
    async with serve(backend=Echo()) as s, s.anthropic() as client:
        await s.chat(messages=[asked(image_part(PHOTO)), *CONVERSATION[1:]])
        for kind in ("function_call_output", "custom_tool_call_output"):
            items = [
                asked(input_image(PHOTO, detail="auto")),
                {"type": "function_call", "call_id": "1", **CALL["function"]},
                {"type": kind, "call_id": "1", "output": [input_image(SCREEN)]},
            ]
            await s.client.responses.create(model="m", input=items)
        async with client.messages.stream(model="m", max_tokens=8, messages=turns) as stream:
            assert await stream.get_final_text() == "Yes"
        assert (await client.messages.count_tokens(model="m", messages=turns)).input_tokens == 2
        other = s.gateway.open(s.session.spec)
        await s.post(key=other.key, json={"model": "m", "messages": CONVERSATION})
    calls = [*s.session.calls, *other.calls]
    assert [call.messages for call in calls] == [CONVERSATION] * 5
    assert pickle.dumps(calls).count(SCREEN.encode()) == 1
    assert b"UncheckedImage" not in pickle.dumps(calls)


@async_test
async def test_a_stored_response_keeps_its_images_and_they_count(serve):
    async with serve(backend=Echo()) as s:
        first = await s.client.responses.create(model="m", input=[user(input_image(PHOTO, detail="low"))])
        go_on = {"model": "m", "previous_response_id": first.id}
        second = await s.client.responses.with_raw_response.create(**go_on, input=[user(input_image(SCREEN))])
        with pytest.raises(openai.BadRequestError, match="may hold 256 images") as caught:
            await s.client.responses.create(**go_on, input=[user(*[input_image(SCREEN)] * MAX_IMAGES)])
    assert image_urls(s.session.calls[1].messages) == [PHOTO, SCREEN]
    assert "X-Etude-Overridden" not in second.headers
    assert caught.value.param == f"input[0].content[{MAX_IMAGES - 1}]"


@async_test
async def test_fields_that_have_no_effect_are_named(serve):
    detailed = {"type": "image_url", "image_url": {"url": PHOTO, "detail": "high"}}
    resized = block(PHOTO) | {"transformations": {"oversized_image": "error"}}
    async with serve(backend=Echo()) as s, s.anthropic() as client:
        replies = [
            await s.client.chat.completions.with_raw_response.create(model="m", messages=[user(detailed)]),
            await s.client.responses.with_raw_response.create(
                model="m", input=[user(input_image(PHOTO, detail="low"))]
            ),
            await client.messages.with_raw_response.create(model="m", max_tokens=8, messages=[user(resized)]),
        ]
    assert [reply.headers["X-Etude-Overridden"] for reply in replies] == ["detail"] * 2 + ["transformations"]
    assert [call.messages for call in s.session.calls] == [[user(image_part(PHOTO))]] * 3


@async_test
async def test_anthropics_computer_tool_is_a_function_whose_failed_result_keeps_its_screenshot(serve):
    tool = {"type": "computer_20250124", "name": "computer", "display_width_px": 64, "display_height_px": 48}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    turn = user(result | {"content": [text_part("missed"), block(SCREEN)]}, block(PHOTO))
    async with serve(backend=Echo()) as s, s.anthropic() as client:
        await client.beta.messages.create(model="m", max_tokens=8, messages=[turn], tools=[tool])
    [call] = s.session.calls
    assert [message["content"] for message in call.messages] == [
        [text_part("Error: missed"), image_part(SCREEN)],
        [image_part(PHOTO)],
    ]
    function = call.tools[0]["function"]
    actions = function["parameters"]["properties"]["action"]["enum"]
    assert "64 x 48" in function["description"] and "scroll" in actions and "zoom" not in actions


@async_test
async def test_nothing_is_fetched_and_the_error_says_how_to_send_it(serve, tmp_path):
    requests = []

    async def picture(request):
        requests.append(request.path)
        return web.Response(body=image_file(), content_type="image/png")

    (file := tmp_path / "a.png").write_bytes(image_file())
    app = web.Application()
    app.router.add_get("/{name}", picture)
    async with TestServer(app) as server, serve(backend=Echo()) as s, s.anthropic() as client:
        for address in (str(server.make_url("/a.png")), file.as_uri(), str(file)):
            with pytest.raises(openai.BadRequestError, match=r"fetches no URL.*data:image/png;base64,"):
                await s.chat([image_part(address)])
            for part in (input_image(address), {"type": "input_image", "file_id": address}):
                with pytest.raises(openai.BadRequestError, match=r"fetches no URL.*data:image/png;base64,"):
                    await s.client.responses.create(model="m", input=[user(part)])
            for source in ({"type": "url", "url": address}, {"type": "file", "file_id": address}):
                with pytest.raises(anthropic.BadRequestError, match=r'fetches no URL.*"type": "base64"'):
                    await client.messages.count_tokens(
                        model="m", messages=[user({"type": "image", "source": source})]
                    )
        await s.http.get(server.make_url("/mine"))
    assert (requests, s.session.calls) == (["/mine"], [])


@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
@async_test
async def test_only_users_and_tools_send_images(serve, role):
    async with serve(backend=Echo()) as s:
        with pytest.raises(openai.BadRequestError, match="move it to a user's message"):
            await s.chat(messages=[{"role": role, "content": [image_part(PHOTO)]}])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: image_file()[:200], "cut short"),
        (lambda: b"%PDF-1.7", "not a PNG, JPEG, WebP or GIF"),
        (lambda: saved(PIL.Image.new("1", (8192, 4097))), "The limit is 33,554,432 pixels"),
        (lambda: image_file().ljust(images.MAX_IMAGE_BYTES + 1), "The limit is 20 MiB"),
    ],
)
@async_test
async def test_a_bad_image_is_a_400_that_names_it(serve, make, words):
    body = {"model": "m", "messages": [user(image_part(PHOTO), image_part(as_url(make())))]}
    async with serve(backend=Echo()) as s:
        status, reply = await s.post(data=io.BytesIO(json.dumps(body).encode()))
    error = reply["error"]
    assert (status, error["code"], error["param"]) == (400, "invalid_image", "messages[0].content[1]")
    assert words in error["message"] and not s.session.server_error


@async_test
async def test_pixels_are_limited_over_a_whole_request(serve):
    part = image_part(as_url(saved(PIL.Image.new("1", (2048, 2048)))))
    async with serve(backend=Echo()) as s:
        await s.chat([part] * 128)
        with pytest.raises(openai.BadRequestError, match="536,870,912 pixels in all"):
            await s.chat([part] * 129)


@async_test
async def test_only_images_may_take_a_body_past_the_usual_limit(serve, monkeypatch):
    large = as_url(image_file().ljust(MAX_BODY_BYTES, b"\xfb"))  # a PNG may have bytes after its end
    parsed = []
    parse_body = inline_images.parse_body
    monkeypatch.setattr(inline_images, "parse_body", lambda body: parsed.append(1) or parse_body(body))

    async def status(*parts, route="/chat/completions", pad=0):
        body = json.dumps({"model": "m", "messages": [user(*parts)]}).replace("/", "\\/")
        return (await s.post(route, data=io.BytesIO(body.encode().ljust(pad))))[0]

    async with serve(backend=Echo()) as s:
        assert await status(image_part(large)) == await status(block(large), route="/messages") == 200
        assert await status(text_part(large)) == 413
        parsed.clear()
        assert await status(image_part(large), text_part("x" * MAX_BODY_BYTES)) == 413
        assert await status(image_part(PHOTO), pad=MAX_BODY_BYTES_WITH_IMAGES + 1) == 413
    assert not parsed


@async_test
async def test_other_calls_are_answered_while_an_image_is_decoded(serve, monkeypatch):
    began, answered, decode = threading.Event(), threading.Event(), images._decode

    def slow_decode(data):
        began.set()
        assert answered.wait(30)
        return decode(data)

    monkeypatch.setattr(images, "_decode", slow_decode)
    async with serve(backend=Echo()) as s:
        looking = asyncio.create_task(s.chat([image_part(image_url("sent only here"))]))
        assert await asyncio.to_thread(began.wait, 30)
        await s.chat("text")
        answered.set()
        await looking
    assert [len(image_urls(call.messages)) for call in s.session.calls] == [0, 1]
