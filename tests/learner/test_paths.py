"""Sorting examples through a trie must give what sorting their whole sequences gives."""

import pickle
import random

import pytest

from etude.learner.batch import Example
from etude.learner.paths import sorted_paths
from etude.trie import SharedSequence, Trie, token_array


@pytest.mark.parametrize("seed", range(30))
def test_paths_are_in_the_order_of_their_tokens_and_add_only_new_ones(seed):
    rng, examples, texts = random.Random(seed), [], [[0]]
    episodes = [Trie(token_array()) for _ in range(3)]
    for _ in range(60):
        start = rng.choice(texts)
        prompt = start[: rng.randint(1, len(start) + 3)] + rng.choices(range(3), k=rng.choice([0, 1, 5]))
        reply = rng.choices(range(3), k=rng.choice([1, 2, 4]))
        texts += [prompt, prompt + reply]
        held = rng.choice([prompt, *(trie.add(prompt) for trie in rng.sample(episodes, 2))])
        examples.append(Example(held, reply))
    examples = pickle.loads(pickle.dumps(rng.sample(examples, 40)))
    inputs = [example.prompt_ids + example.completion_ids[:-1] for example in examples]
    order = sorted(range(len(examples)), key=inputs.__getitem__)
    previous = []
    for path, index in zip(sorted_paths(examples), order, strict=True):
        assert path.example is examples[index]
        assert path.first_index == sum(len(example.completion_ids) for example in examples[:index])
        assert path.shared == sum(previous[:n] == inputs[index][:n] for n in range(1, len(previous) + 1))
        assert path.ids(0, path.length).tolist() == inputs[index]
        previous = inputs[index]


def test_no_examples_have_no_paths():
    assert sorted_paths([]) == []


def test_sorting_reads_each_token_of_a_long_conversation_a_few_times(monkeypatch):
    rng, prompts, history, examples = random.Random(0), Trie(token_array()), [], []
    for _ in range(300):
        history += rng.choices(range(1000), k=95)
        examples.append(Example(prompts.add([*history, 1, 2]), rng.choices(range(1000), k=5)))
        history += examples[-1].completion_ids
    read, counts = SharedSequence.read, []

    def counting(*arguments):
        counts.append(len(items := read(*arguments)))
        return items

    monkeypatch.setattr(SharedSequence, "read", counting)
    sorted_paths(examples[::2])  # calls with no advantage are left out
    assert len(history) < sum(counts) < 3 * len(history)
