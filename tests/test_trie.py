"""A trie's sequences must equal what was added, and hold each distinct prefix once."""

import pickle
import random

import pytest

from etude.trie import Trie, token_array

KINDS = {
    "ids": (token_array, lambda number: number),
    "messages": (list, lambda number: {"role": "user", "content": str(number)}),
}


def branching(rng, count=40):
    """Few values, so that sequences also agree by chance. Some are empty, repeated or cut short."""
    sequences = [[]]
    for _ in range(count):
        start = rng.choice(sequences)
        start = start[: rng.choice([len(start), rng.randint(0, len(start))])]
        sequences.append(start + rng.choices(range(3), k=rng.choice([0, 1, 2, 9])))
    return sequences


def distinct_prefixes(sequences):
    return len({tuple(each[:length]) for each in sequences for length in range(1, len(each) + 1)})


def items_held(trie):
    return sum(len(delta.rest) for delta in trie.deltas)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(10))
def test_sequences_behave_as_the_lists_that_were_added(kind, seed):
    rng, (empty, item) = random.Random(seed), KINDS[kind]
    numbers, trie = branching(rng), Trie(empty())
    lists = [list(map(item, each)) for each in numbers]
    added = [trie.add(each) for each in lists]
    assert items_held(trie) == distinct_prefixes(numbers)
    for shared, plain in zip(pickle.loads(pickle.dumps(added)), lists, strict=True):
        assert shared == plain == list(shared)
        assert shared != [*plain, item(0)]
        assert (len(shared), shared + plain) == (len(plain), plain * 2)
        part = slice(rng.randint(-12, 12), rng.choice([None, rng.randint(-12, 30)]), rng.choice([None, -2]))
        assert shared[part] == plain[part]
        assert [shared[index] for index in range(-len(plain), 0)] == plain
        with pytest.raises(IndexError):
            shared[len(plain)]


@pytest.mark.parametrize("seed", range(10))
def test_some_sequences_of_several_tries_are_merged_in_any_order(seed):
    rng, pairs = random.Random(seed), []
    for _ in range(3):
        source = Trie(token_array())
        pairs += [(source.add(each), each) for each in branching(rng)]
    shared, plain = zip(*rng.choices(pairs, k=80), strict=True)
    merged, mirror = Trie(token_array()), Trie(token_array())
    assert tuple(mirror.extend(*merged.add(each).delta) for each in shared) == plain
    assert items_held(merged) == distinct_prefixes(plain)


def test_the_last_of_thousands_of_turns_is_pickled_without_recursion():
    trie = Trie(token_array())
    for turn in range(5000):
        last = trie.extend(turn - 1, turn, [turn])
    assert pickle.loads(pickle.dumps(last)) == list(range(5000))
