from hypothesis import given
from hypothesis import strategies as st

from etude.learner.batch import Example
from etude.learner.tree import pack_trees

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8)
forests = st.lists(st.builds(Example, tokens, tokens), min_size=1, max_size=12)


@given(forests, st.integers(1, 60))
def test_every_reply_token_is_predicted_once_from_its_own_context(examples, budget):
    expected = [
        (example.prompt_ids + example.completion_ids[:at], token)
        for example in examples
        for at, token in enumerate(example.completion_ids)
    ]
    found = []
    for tree in pack_trees(examples, budget):
        assert len(tree.ids) <= max(budget, tree.positions.max() + 1)
        for index, node, target in zip(tree.indices, tree.nodes, tree.targets, strict=True):
            seen = [key for key in range(node + 1) if node < tree.subtree_end[key]]
            assert tree.positions[seen].tolist() == list(range(len(seen)))
            found.append((index, (tree.ids[seen].tolist(), target)))
    assert sorted(found) == list(enumerate(expected))


@given(forests)
def test_each_distinct_prefix_is_one_token(examples):
    inputs = [example.prompt_ids + example.completion_ids[:-1] for example in examples]
    (tree,) = pack_trees(examples, 1000)
    assert len(tree.ids) == len({tuple(ids[:length]) for ids in inputs for length in range(1, len(ids) + 1)})


def test_trees_are_cut_between_groups():
    examples = [Example([group] * 100, [member] * 6) for group in range(9) for member in range(4)]
    assert [len(tree.ids) for tree in pack_trees(examples, 470)] == [360, 360, 360]
