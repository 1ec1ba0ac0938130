"""Prompts of an exact length, which share nothing but the chat template's first tokens."""

import random
import re

from tokenizers import Tokenizer


def exact_prompts(model, count, tokens):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    words = sorted(" " + token[1:] for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{3,6}", token))
    rng = random.Random(0)
    framing = len(tokenizer.encode("user:\nSay\nassistant:\n").ids)
    return ["Say" + "".join(rng.choices(words, k=tokens - framing)) for _ in range(count)]
