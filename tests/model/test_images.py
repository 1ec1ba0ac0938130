"""Images from a chat's messages to the sampler's log-probabilities and the learner's gradients."""

import dataclasses
import random
import shutil
from unittest import mock

import pytest
import torch
from support.batches import OBJECTIVE, accumulate, as_batch, assert_gradients, make_learner
from support.hub import read_tensors, write_tensors
from support.models import END_ID
from support.policies import (
    CPU,
    GPU_FAMILIES,
    GPU_FLOAT32,
    INTERPRETED,
    routed_as,
    run_requests,
    with_adapter,
)
from support.sampling import make_sampler
from support.vision import (
    VISION_FAMILIES,
    encode_chat,
    image_processor,
    own_inputs,
    own_logprobs,
    picture,
    user,
    vision_folder,
)

from etude.data.images import read_image
from etude.learner.batch import Example
from etude.learner.micro_batch import MicroBatchLimits
from etude.learner.mixer import TreeMixer
from etude.model.files import load_model
from etude.model.image_encoder import ImageEncoder
from etude.model.image_processor import ImageProcessor
from etude.model.policy import towers
from etude.records import PromptImage
from etude.runtime.model_process.trial import add_image_encoder
from etude.sampler.embedded.plain import PlainSampler
from etude.sampler.protocol import SampleRequest

A, B, TALL = picture(1), picture(2), picture(3, 8, 28)


REPLY = {"role": "assistant", "content": "ok"}
CHATS = [
    [user(A, "What?")],
    [user(A, "What?")],
    [user(B, "What?")],  # the same ids
    [user(A, "What?"), REPLY, user("And", TALL, B, "?")],
    [user(A, "What?"), REPLY, user("And", TALL, A, "?")],
    [{"role": "user", "content": "No image."}],
]


def each_vision_family():
    cases = [pytest.param(CPU, name, id=f"cpu-{name}") for name in VISION_FAMILIES]
    for label, backend in (("gpu", GPU_FAMILIES), ("gpu-float32", GPU_FLOAT32)):
        cases += [pytest.param(backend, n, id=f"{label}-{n}", marks=pytest.mark.gpu) for n in VISION_FAMILIES]
    return pytest.mark.parametrize(("backend", "family"), cases)


def load(backend, family, prepare=lambda model: None):
    model = load_model(str(vision_folder(family)), torch.float32)
    for name in towers(model):
        model.get_submodule(name).requires_grad_(False)
    torch.manual_seed(0)  # or an adapter would depend on the tests that ran before
    prepare(model)
    policy, decoder, reference = backend.take(model)
    add_image_encoder(decoder, image_processor(family))
    return policy, decoder, reference


def requests_for(family, chats, max_tokens=6):
    prompts = [encode_chat(family, chat) for chat in chats]
    return [
        SampleRequest(ids, max_tokens, 1.0, 1000 * number, images=images)
        for number, (ids, images) in enumerate(prompts)
    ]


def assert_sampled_as_plain(backend, family, reference, chats, replies):
    for chat, reply in zip(chats, replies, strict=True):
        with torch.no_grad(), routed_as(reference, reply.token_values):
            expected = own_logprobs(reference, own_inputs(family, chat), reply.ids)
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=backend.logprob_tolerance)


@each_vision_family()
def test_the_sampler_equals_the_plain_model_and_encodes_each_image_once(backend, family):
    _, decoder, reference = load(backend, family)
    requests = requests_for(family, CHATS)
    sampler = make_sampler(decoder)
    assert_sampled_as_plain(backend, family, reference, CHATS, run_requests(sampler, requests))
    assert decoder.image_encoder.images_encoded == 3
    assert sampler.tokens_prefilled < sum(len(request.prompt_ids) for request in requests)


@pytest.mark.parametrize(
    ("family", "width"), [("smolvlm", 1), ("qwen3_vl", 1), ("qwen3_vl", 2), ("gemma3", 1)]
)
def test_the_sampler_equals_it_with_kernels(family, width):
    """Triton's interpreter is slow, so there is no trial and no template. The image crosses a page's end."""
    _, decoder, reference = load(INTERPRETED, family)
    processor = image_processor(family)
    decoder.image_encoder = ImageEncoder(decoder.model, processor, lambda *_: None)
    url = picture(4, 8, 4) if family == "smolvlm" else A
    inputs = processor._run(f"Look {processor.placeholder}?", read_image(url).pixels())
    ids = inputs["input_ids"][0].tolist()
    start = ids.index(processor.token_id)
    image = PromptImage("digest", url, start, len(ids) - ids[::-1].index(processor.token_id))
    assert image.start // 16 < image.stop // 16
    (reply,) = run_requests(
        make_sampler(decoder, widths=(width,)), [SampleRequest(ids, 2, 1.0, 0, images=(image,))]
    )
    assert reply.logprobs == pytest.approx(own_logprobs(reference, inputs, reply.ids).tolist(), abs=1e-4)


@each_vision_family()
def test_the_sampler_equals_it_in_short_passes_with_drafts_and_under_preemption(backend, family):
    _, decoder, reference = load(backend, family)
    requests = requests_for(family, CHATS, 40)
    room = max(len(request.prompt_ids) for request in requests) + 80
    widths = (1,) if decoder.architecture.recurrent else (3,)
    sampler = make_sampler(decoder, room, prefill_tokens=13, end_ids=(), state_slots=9, widths=widths)
    if family.endswith("moe") and backend is GPU_FAMILIES:  # computed again, a tie may take another expert
        backend = dataclasses.replace(backend, logprob_tolerance=0.5)
    replies = run_requests(sampler, requests, lambda step: step == 25 and sampler.clear_cache())
    assert_sampled_as_plain(backend, family, reference, CHATS, replies)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_prompts_that_differ_only_in_their_image_share_no_page_after_it(family):
    sampler = make_sampler(load(CPU, family)[1])
    first, second = (
        dataclasses.replace(r, seed=0, temperature=0) for r in requests_for(family, CHATS[1:3], 1)
    )
    assert first.prompt_ids == second.prompt_ids
    logprobs, prefilled = [], []
    for request in (first, second, first):
        before = sampler.tokens_prefilled
        logprobs.append(run_requests(sampler, [request])[0].logprobs[0])
        prefilled.append(sampler.tokens_prefilled - before)
    assert abs(logprobs[0] - logprobs[1]) > 1e-4 > abs(logprobs[0] - logprobs[2])
    assert prefilled[1] >= len(second.prompt_ids) - second.images[0].start
    assert prefilled[2] <= 4


def check_gradients(backend, family, chats, limits=None, prepare=lambda model: None):
    policy, decoder, reference = load(backend, family, prepare)
    if decoder.architecture.experts and backend is GPU_FAMILIES:
        backend = dataclasses.replace(backend, gradient_tolerance=0.5)  # no routing is replayed here
    rng, examples, logprobs = random.Random(0), [], []
    for chat in chats:
        (ids, images), reply = encode_chat(family, chat), rng.choices(range(200), k=4)
        logprobs.append(own_logprobs(reference, own_inputs(family, chat), reply, OBJECTIVE.temperature))
        examples.append(Example(ids, reply, rng.gauss(0, 1), logprobs[-1].tolist(), [0] * 4, images=images))
    batch = as_batch(examples)
    sum(
        -e.advantage * own.sum() / batch.loss_tokens for e, own in zip(examples, logprobs, strict=True)
    ).backward()
    stats = accumulate(make_learner(policy, decoder, limits), policy, batch)
    expected = {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in reference.named_parameters()
        if p.requires_grad
    }
    assert_gradients(policy, expected, backend)
    assert decoder.image_encoder.images_encoded == 3
    return stats, examples


def distinct_tokens(examples):
    def nodes(example):
        row = example.prompt_ids + example.completion_ids[:-1]
        for end in range(1, len(row) + 1):
            yield tuple(row[:end]), tuple(image.digest for image in example.images if image.start < end)

    return len({node for example in examples for node in nodes(example)})


@each_vision_family()
def test_the_learner_has_the_plain_gradient_and_computes_each_shared_token_once(backend, family):
    stats, examples = check_gradients(backend, family, CHATS)
    assert stats.tokens_computed == distinct_tokens(examples)


@each_vision_family()
def test_an_adapters_gradient_is_the_same_when_pieces_end_among_images(backend, family):
    check_gradients(backend, family, CHATS, MicroBatchLimits(15, 15), with_adapter)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_a_sampled_image_token_is_an_ordinary_token(family):
    _, decoder, reference = load(CPU, family)
    (request,), earlier = requests_for(family, CHATS[:1]), [image_processor(family).token_id, 5]
    longer = dataclasses.replace(request, prompt_ids=request.prompt_ids + earlier)
    (reply,) = run_requests(make_sampler(decoder), [longer])
    expected = own_logprobs(reference, own_inputs(family, CHATS[0]), earlier + reply.ids)[2:]
    assert reply.ids and reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def refusal(sampler, family="qwen3_vl"):
    """Text is still answered."""
    with_image, text = run_requests(sampler, requests_for(family, [CHATS[0], CHATS[-1]]))
    assert text.ids and not with_image.ids
    return with_image.image_error


def test_a_fast_path_that_is_wrong_for_images_fails_its_trial(monkeypatch):
    _, decoder, _ = load(CPU, "gemma3")
    monkeypatch.setattr(
        "etude.learner.passes.TreeMixer", lambda *given: TreeMixer(*given[:5])
    )  # no lookahead
    sampler = make_sampler(decoder)
    assert "The fast path is wrong for this model's images" in refusal(sampler, "gemma3")
    assert "The fast path is wrong" in refusal(sampler, "gemma3")  # though the image is cached by now


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("No room"), IndexError("No row")])
def test_another_failure_is_logged_and_the_next_image_takes_the_trial(error, caplog):
    _, decoder, _ = load(CPU, "qwen3_vl")
    trial = mock.Mock(side_effect=[error, None])
    decoder.image_encoder = ImageEncoder(decoder.model, image_processor("qwen3_vl"), trial)
    said = refusal(sampler := make_sampler(decoder))
    assert str(error) in said and ("smaller images" in said) == isinstance(error, torch.OutOfMemoryError)
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [error]
    (reply,) = run_requests(sampler, requests_for("qwen3_vl", CHATS[:1]))
    assert reply.ids and trial.call_count == 2


def test_the_plain_path_refuses_images():
    model = load_model(str(vision_folder("qwen3_vl")), torch.float32)
    assert "Images need the fast path" in refusal(PlainSampler(model, [END_ID], 2048, can_pad=True))


def test_a_processor_that_disagrees_with_the_gateways_is_refused():
    _, decoder, _ = load(CPU, "qwen3_vl")
    kwargs = {"size": {"shortest_edge": 16, "longest_edge": 64}}
    add_image_encoder(decoder, ImageProcessor(str(vision_folder("qwen3_vl")), kwargs=kwargs))
    assert "An image has 15 tokens in its prompt" in refusal(make_sampler(decoder))


def test_a_model_that_came_without_its_tower_does_not_look_through_a_random_one(tmp_path):
    shutil.copytree(vision_folder("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    write_tensors(tmp_path, {name: t for name, t in read_tensors(tmp_path).items() if "visual" not in name})
    _, decoder, _ = CPU.take(load_model(str(tmp_path), torch.float32))
    add_image_encoder(decoder, ImageProcessor(str(tmp_path)))
    assert "has no weights for model.visual." in refusal(make_sampler(decoder))
