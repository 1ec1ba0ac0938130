"""Tiny vision-language models with their real processors, and transformers' own way from a chat to logits."""

import asyncio
import base64
import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path

import PIL.Image
import torch

from etude.gateway import ChatTokenizer
from etude.gateway.chat.conversation import Conversation
from etude.gateway.chat.message_parser import parse_messages
from etude.model.image_processor import ImageProcessor
from support.families import tiny_family
from support.images import image_part, image_url, text_part
from support.models import tiny_tokenizer
from support.templates import template_source

_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "image_processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 2,
        "size": {"shortest_edge": 16, "longest_edge": 1024},
    },
}
_GEMMA4 = {
    "tokens": {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
    "image_processor": {
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": 2,
        "max_soft_tokens": 70,
    },
    "vision": {"position_embedding_size": 128},
    "template": "gemma4",
}
# Gemma's images are longer than its window, and its larger models' image tokens see each other.
VISION_FAMILIES = {
    "smolvlm": {
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 16},
            "max_image_size": {"longest_edge": 8},
        },
        "processor": {"image_seq_len": 4},
        "template": "smolvlm",
    },
    "qwen3_vl": _QWEN | {"template": "qwen3_vl"},
    "qwen3_5": _QWEN | {"template": "qwen3_5_nothink"},
    "qwen3_5_moe": _QWEN | {"template": "qwen3_5_nothink"},
    "gemma3": {
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "image_processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        },
        "processor": {"image_seq_length": 16},
        "config": {"mm_tokens_per_image": 16},
        "template": "gemma3",
    },
    "gemma4": _GEMMA4,
    "gemma4_large": _GEMMA4 | {"family": "gemma4", "text": {"use_bidirectional_attention": "vision"}},
}


def picture(seed, width=20, height=12):
    return image_url(seed, (width, height))


def content(*items):
    return [image_part(item) if item.startswith("data:") else text_part(item) for item in items]


def user(*items):
    return {"role": "user", "content": content(*items)}


@functools.cache
def _saved(name):
    spec, kept = VISION_FAMILIES[name], tempfile.TemporaryDirectory()
    base, folder = tiny_tokenizer(), Path(kept.name)
    tokenizer = type(base)(
        tokenizer_object=base.backend_tokenizer,
        eos_token=base.eos_token,
        bos_token="<|im_start|>",
        pad_token=base.eos_token,
        extra_special_tokens=spec["tokens"],
        chat_template=template_source(spec["template"]),
    )
    if name == "smolvlm":
        tokenizer.add_special_tokens({"extra_special_tokens": ["<end_of_utterance>", "<global-img>"]})
    tokenizer.save_pretrained(folder)
    config = spec.get("config", {}) | {"image_token_id": tokenizer.image_token_id}
    model = tiny_family(spec.get("family", name), 0, config, spec.get("vision", {}), **spec.get("text", {}))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(spec["image_processor"]))
    (folder / "processor_config.json").write_text(json.dumps(spec.get("processor", {})))
    return kept, folder


def vision_folder(name):
    """Shared by all tests of a process, so none may change it."""
    return _saved(name)[1]


@functools.cache
def image_processor(name):
    return ImageProcessor(str(vision_folder(name)))


@functools.cache
def vision_tokenizer(name):
    return ChatTokenizer.load(str(vision_folder(name)), {}, images=image_processor(name))


def encode_chat(name, messages):
    ids, images = asyncio.run(
        vision_tokenizer(name).encode_conversation(Conversation(parse_messages(messages)))
    )
    return list(ids), images


def own_inputs(name, messages, tools=None):
    """From transformers' own processor and the template, with no part of Etude but the loading."""
    processor, images = image_processor(name)._load()[0], []

    def own_part(part):
        if part["type"] == "text":
            return part
        images.append(
            PIL.Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        )
        return {"type": "image"}

    def own_content(given):
        if isinstance(given, list):
            return list(map(own_part, given))
        return content(given) if name == "smolvlm" else given

    messages = [message | {"content": own_content(message["content"])} for message in messages]
    text = processor.tokenizer.apply_chat_template(
        messages, tools, tokenize=False, add_generation_prompt=True
    )
    return processor(text=[text], images=[images] if images else None, return_tensors="pt")


def own_logprobs(model, inputs, completion_ids, temperature=1.0):
    """The model's own forward pass over the prompt and the reply.

    It would take a sampled image token for part of an image, so only its embeddings see the reply's ids.
    """
    given, length = dict(inputs), inputs["input_ids"].shape[1]
    reply = torch.tensor([completion_ids[:-1]], dtype=torch.int64)
    given["input_ids"] = torch.cat([inputs["input_ids"], torch.zeros_like(reply)], 1)
    given["attention_mask"] = torch.ones_like(given["input_ids"])
    for name in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
        given[name] = torch.nn.functional.pad(given[name], (0, len(completion_ids) - 1))

    def with_reply(_, args):
        return torch.cat([args[0][:, :length], reply], 1) if args[0].ndim == 2 else None

    with contextlib.ExitStack() as hooks:
        for module in model.get_decoder().modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(with_reply))
        logits = model(**given, use_cache=False).logits[0, length - 1 :]
    return (logits / (temperature or 1.0)).log_softmax(1)[range(len(completion_ids)), completion_ids]
