"""The kernels against a plain masked product, with tiles of unlike sides and keys from a stored prefix."""

import random

import numpy as np
import pytest
import torch
from support.triton_interpreter import speed_up_interpreter

from etude.learner.batch import Example
from etude.learner.mixer import unbranched_segments
from etude.learner.packing import pack_trees
from etude.learner.paths import sorted_paths
from etude.model.architecture import AttentionLayer
from etude.model.attention import attend
from etude.model.kernels.tree_attention import Tiles


def random_tree(seed, run):
    rng, prompts = random.Random(seed), [[]]
    for number in range(6):
        earlier = rng.choice(prompts[-3:])
        prompts.append(
            earlier[: rng.randint(len(earlier) // 2, len(earlier))] + [number] * rng.randint(1, run)
        )
    (tree,) = pack_trees(sorted_paths([Example(prompt, [0]) for prompt in prompts[1:]]), 10**6)
    return tree


def lookahead_in_runs(tree):
    """Every other unbranched run of tokens is an image whose tokens all see each other."""
    ahead = np.zeros(tree.size, np.int64)
    for start, length, *_ in sorted(unbranched_segments(tree.parents, 0)[0])[::2]:
        ahead[start : start + length] = np.arange(length)[::-1]
    return ahead


def check(tree, prefix, window, width, device, dtype, tolerance, looks_ahead=False):
    from etude.model.kernels.tree_attention import TreeAttention

    ends = prefix + np.append(np.full(prefix, tree.size), tree.subtree_end)
    positions = np.append(np.arange(prefix), prefix + tree.positions)
    layer = AttentionLayer(0, 2, 1, width, width**-0.5, window, None, 0)
    torch.manual_seed(0)
    shapes = [(tree.size, 2), (len(ends), 1), (len(ends), 1), (tree.size, 2)]
    *inputs, d_out = (
        torch.randn(*shape, width, device=device, dtype=dtype).requires_grad_() for shape in shapes
    )
    ahead = np.pad(lookahead_in_runs(tree), (prefix, 0)) * looks_ahead
    attention = TreeAttention(ends, positions, layer, inputs[0], ahead if looks_ahead else None)
    out = attention(layer, *inputs, None)

    keys, queries = np.arange(len(ends)), np.arange(prefix, len(ends))[:, None]
    visible = (keys <= queries + ahead[queries]) & (queries < ends)
    visible &= positions[queries] - positions < (window or np.inf)
    by_head = (tensor.float().transpose(0, 1) for tensor in inputs)
    expected = attend(layer, *by_head, torch.from_numpy(visible).to(device), None).transpose(0, 1).to(dtype)
    results = ([result, *torch.autograd.grad(result, inputs, d_out)] for result in (out, expected))
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(
    ("seed", "prefix", "window", "looks_ahead"),
    [(0, 0, None, False), (1, 75, None, False), (2, 130, 70, False), (1, 9, 70, True)],
)
def test_unlike_tiles_in_the_interpreter(seed, prefix, window, looks_ahead, monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
    speed_up_interpreter()
    tiles = Tiles(32, 16, 4, 2), Tiles(64, 32, 4, 2), Tiles(16, 32, 4, 2)
    monkeypatch.setattr("etude.model.kernels.tree_attention.choose_tiles", lambda *_: tiles)
    check(random_tree(seed, 60), prefix, window, 16, "cpu", torch.float32, 1e-5, looks_ahead)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_the_tiles_of_this_gpu(width, window, looks_ahead):
    for seed, prefix in enumerate((0, 1, 1500, 8200)):
        check(random_tree(seed, 1500), prefix, window, width, "cuda", torch.bfloat16, 0.01, looks_ahead)
