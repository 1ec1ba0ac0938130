import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import distinct_tokens

from etude.learner.batch import Example
from etude.learner.packing import pack_trees
from etude.learner.paths import sorted_paths

tokens = st.lists(st.integers(0, 1), min_size=1, max_size=12)
forests = st.lists(st.builds(Example, tokens, tokens), min_size=1, max_size=12)


def pack(examples, *limits):
    return list(pack_trees(sorted_paths(examples), *limits))


@settings(max_examples=150)
@given(forests, st.integers(1, 60), st.integers(0, 9), st.booleans())
def test_every_reply_token_is_predicted_once_from_its_own_context(examples, budget, spare, with_gradient):
    expected = [
        (example.prompt_ids + example.completion_ids[:at], token)
        for example in examples
        for at, token in enumerate(example.completion_ids)
    ]
    found, stored, unlearned = [], [], []
    for tree in pack(examples, budget, budget + spare, with_gradient):
        assert 0 < tree.size <= budget + spare
        assert tree.prefix <= len(stored)
        prefix = stored[: tree.prefix]
        if tree.forward_only:
            unlearned.append(prefix + tree.ids.tolist())
        else:
            replies = tree.replies
            for index, node, target in zip(replies.indices, replies.nodes, replies.targets, strict=True):
                seen = [key for key in range(node + 1) if node < tree.subtree_end[key]]
                assert tree.positions[seen].tolist() == list(range(tree.prefix, tree.prefix + len(seen)))
                found.append((index, (prefix + tree.ids[seen].tolist(), target)))
            if with_gradient:  # a trunk learns after all that hangs from it, and before any other trunk above
                assert not tree.trunk or unlearned.pop() == prefix + tree.ids[: tree.trunk].tolist()
                assert prefix == (unlearned[-1] if unlearned else [])
        if tree.is_piece:
            stored = prefix + tree.ids[: tree.trunk].tolist()
    assert sorted(found) == list(enumerate(expected))
    assert not unlearned


@given(forests, st.sampled_from([1, 2, 5, 15, 1000]))
def test_each_distinct_prefix_is_learned_once_and_recomputed_at_most_once(examples, budget):
    trees = pack(examples, budget)
    assert sum(tree.size for tree in trees if not tree.forward_only) == distinct_tokens(examples)
    assert sum(tree.size for tree in trees if tree.forward_only) <= max(0, distinct_tokens(examples) - budget)


def test_trees_are_cut_between_groups():
    examples = [Example([group] * 100, [member] * 6) for group in range(9) for member in range(4)]
    assert [tree.size for tree in pack(examples, 470)] == [360, 360, 360]


def test_a_short_prefix_is_repeated_and_takes_no_pass_of_its_own():
    examples = [Example([9] * 10, [member] * 71) for member in range(4)]
    assert [(tree.size, tree.is_piece) for tree in pack(examples, 160)] == [(150, False), (150, False)]


@pytest.mark.parametrize("largest", [1520, 1580, 1660])
def test_no_pass_is_tiny_when_conversations_leave_a_short_branch_at_each_turn(largest):
    examples = []
    for episode in range(1, 5):
        history = []
        for turn in range(30):
            history = history + [turn] * 95
            examples.append(Example(history, [episode, 7, 7, 7, 7]))
            history = [*history, episode, 8, 8, 8, 8]  # the reply comes back as other tokens
    sizes = [tree.size for tree in pack(examples, 2100, largest) if not tree.forward_only]
    assert min(sizes) >= largest // 8
    assert sum(sizes) <= distinct_tokens(examples) + 3 * 100  # the first turn is repeated


@pytest.mark.parametrize("turns", [30, 300])
def test_a_conversation_takes_passes_in_step_with_its_tokens(turns):
    history = [0] * 10 * turns
    examples = [Example(history[: 10 * turn], [1, 1, 1]) for turn in range(1, turns + 1)]
    trees = pack(examples, 120)
    assert sum(tree.size for tree in trees if not tree.forward_only) == 12 * turns
    assert sum(not tree.forward_only for tree in trees) <= turns // 10 + 1


def test_a_call_a_little_over_two_passes_long_has_two_equal_trunks():
    trees = pack([Example([0] * 210, [1])], 100)
    assert [tree.size for tree in trees if tree.forward_only] == [55, 55]
