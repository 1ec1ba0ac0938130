"""TRL's copies of real chat templates, on the tiny vocabulary with each template's own special tokens."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest

from etude.gateway import ChatTokenizer
from support.models import tiny_tokenizer

_TRL = importlib.util.find_spec("trl")  # found without importing it, which is slow
_FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\[/?(?:INST|THINK|ARGS|TOOL_[A-Z]+)\]|</?assistant>"
    r"|<(?:function|param)(?= name=)|</param>|(?<=</param>)</function>"  # MiniCPM's
)
# Lists tools, and writes calls in a format of its own.
UNKNOWN_CALLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}RUN {{ call.function.name }} WITH {{ call.function.arguments }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def template_names():
    """The files that end in `_training` are TRL's own edits of the others."""
    names = sorted(file.stem for file in _FOLDER.glob("*.jinja")) if _FOLDER else []
    return [name for name in names if not name.endswith("_training")]


def template_source(name):
    if name not in template_names():
        pytest.skip(f"needs TRL's copy of the chat template {name}")
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def with_own_tokens(name, **variables):
    """Returns the gateway's tokenizer and transformers'."""
    base = tiny_tokenizer()
    base.chat_template = template_source(name)
    base.bos_token = "<|im_start|>"
    base.add_special_tokens({"extra_special_tokens": sorted(set(_TOKEN.findall(base.chat_template)))})
    return ChatTokenizer(base, variables), base
