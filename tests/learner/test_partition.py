from hypothesis import given
from hypothesis import strategies as st

from etude.learner.batch import Example
from etude.learner.packing import pack_trees
from etude.learner.partition import partition_examples
from etude.learner.paths import sorted_paths

calls = st.lists(st.integers(0, 3), min_size=1, max_size=9)


@given(st.lists(st.lists(calls, min_size=1, max_size=3), max_size=12), st.integers(1, 5))
def test_every_episode_goes_whole_and_in_order_to_one_rank(episodes, ranks):
    examples = [Example(prompt, [1], episode=n) for n, prompts in enumerate(episodes) for prompt in prompts]
    parts = partition_examples(examples, ranks)
    assert sorted((e for part in parts for e in part), key=lambda e: e.episode) == examples
    assert sum(len({e.episode for e in part}) for part in parts) == len(episodes)


def test_ranks_get_equal_trees_and_not_equal_counts():
    shared = [Example([0] * 400, [n] * 10, episode=n) for n in range(40)]
    apart = [Example([n] * 190, [1] * 10, episode=n) for n in range(40, 44)]
    parts = partition_examples(shared + apart, 2)
    assert [len(part) for part in parts] == [40, 4]
    assert [len(tree.ids) for part in parts for tree in pack_trees(sorted_paths(part), 10**6)] == [760, 796]
