"""A Llama with a prefix cache, in NumPy, so that a stand-in starts without importing torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

BLOCK = 16


def read_weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_adapter(folder):
    """Its rank, and what it adds to each matrix."""
    config, tensors = json.loads((Path(folder) / "adapter_config.json").read_text()), read_weights(folder)
    return config["r"], {
        name.removeprefix("base_model.model.").replace(".lora_A", ""): (
            tensors[name.replace("lora_A", "lora_B")] @ down * config["lora_alpha"] / config["r"]
        )
        for name, down in tensors.items()
        if "lora_A" in name
    }


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


class Llama:
    def __init__(self, folder):
        self.config = json.loads((Path(folder) / "config.json").read_text())
        self.weights = read_weights(folder)
        self.cache = {}  # by adapter name and tokens. As in the engines, new weights do not empty it
        self.cached_tokens = 0

    def reload(self, folder):
        self.load(read_weights(folder))

    def load(self, tensors):
        for name, tensor in tensors.items():
            if name not in self.weights or tensor.shape != self.weights[name].shape:
                raise ValueError(f"Attempted to load weight {name} of shape {tensor.shape}")
            self.weights[name] = tensor

    def logits(self, tokens, past, adapter_name=None, adapter=None):
        """For the token after `tokens`. `past` holds a request's keys and values, and starts empty."""
        if not past:
            for end in range(BLOCK, len(tokens), BLOCK):
                past[:] = self.cache.get((adapter_name, *tokens[:end]), past)
            self.cached_tokens += len(past[0][0]) if past else 0
        start = len(past[0][0]) if past else 0
        weights = self.weights | {name: self.weights[name] + added for name, added in (adapter or {}).items()}
        logits = self._forward(weights, tokens[start:], start, past)[-1]
        for end in range(start // BLOCK * BLOCK + BLOCK, len(tokens) + 1, BLOCK):
            self.cache[adapter_name, *tokens[:end]] = [(keys[:end], values[:end]) for keys, values in past]
        return logits

    def prompt_logits(self, tokens):
        """After each token. As in vLLM, the cache is not used for these."""
        return self._forward(self.weights, tokens, 0, [])

    def _forward(self, weights, tokens, start, past):
        size, heads = self.config["head_dim"], self.config["num_attention_heads"]
        positions = start + np.arange(len(tokens))
        rates = self.config["rope_parameters"]["rope_theta"] ** (-np.arange(0, size, 2) / size)
        angles = np.tile(positions[:, None, None] * rates, 2)

        def rotate(x):
            turned = np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
            return x * np.cos(angles) + turned * np.sin(angles)

        def norm(x, name):
            scale = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
            return x / scale * weights[f"{name}.weight"]

        def project(x, name):
            return x @ weights[f"{name}_proj.weight"].T

        x = weights["model.embed_tokens.weight"][tokens]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            normed = norm(x, f"{layer}.input_layernorm")
            q, k, v = (project(normed, f"{layer}.self_attn.{n}").reshape(len(x), -1, size) for n in "qkv")
            k, v = (np.repeat(part, heads // k.shape[1], 1) for part in (rotate(k), v))
            if start:
                k, v = (np.concatenate(pair) for pair in zip(past[index], (k, v), strict=True))
            past[index : index + 1] = [(k, v)]
            scores = np.einsum("qhd,khd->hqk", rotate(q), k) / np.sqrt(size)
            scores[:, positions[:, None] < np.arange(len(k))] = -np.inf
            attended = np.einsum("hqk,khd->qhd", np.exp(log_softmax(scores)), v)
            x = x + project(attended.reshape(len(x), -1), f"{layer}.self_attn.o")
            normed = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = project(normed, f"{layer}.mlp.gate"), project(normed, f"{layer}.mlp.up")
            x = x + project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
        return norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T
