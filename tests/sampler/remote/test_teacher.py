"""A teacher on a stand-in for vLLM's server."""

import contextlib
import math
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import serve
from support.models import VOCAB_SIZE, save_tiny_model, tiny_model, tiny_tokenizer
from support.policies import plain_logprobs
from support.processes import async_test

from etude import ConfigError, RunError
from etude.config.teacher import TeacherSettings
from etude.gateway import ChatTokenizer
from etude.records import TEACHER_LOGPROBS, Call
from etude.runtime.teacher import check_served_vocabulary
from etude.sampler.remote import teacher as module
from etude.trie import Trie, token_array

STUDENT = ChatTokenizer(tiny_tokenizer(), {})


@contextlib.asynccontextmanager
async def teaching(folder, *flags, path="/v1/", **settings):
    server = await serve("vllm", folder, *flags, environment={})
    teacher = module.RemoteTeacher(TeacherSettings(url=server.url + path, **settings), timeout_s=60)
    try:
        await teacher.connect()
        await check_served_vocabulary(STUDENT, teacher)
        await teacher.probe(STUDENT.size, VOCAB_SIZE)
        server.prompts.clear()
        yield teacher, server
    finally:
        await teacher.stop()
        await server.crash()


def call(prompt_ids, completion_ids):
    return Call("c", "agent", [], "", "stop", 1.0, 9, prompt_ids, completion_ids)


def scores(made):
    return list(array("f", made.token_values[TEACHER_LOGPROBS]))


@async_test
async def test_one_request_scores_every_turn_of_a_growing_conversation(model_dir):
    calls = [
        call([5, 6], [7, 0]),
        call([5, 6, 7, 0, 9], [287, 4]),
        call([5, 6], [7, 0]),
        call([5, 6], [7, 8]),
    ]
    async with teaching(model_dir) as (teacher, server):
        await teacher.score([calls, []])
    assert sorted(server.prompts) == [[5, 6, 7, 0, 9, 287, 4], [5, 6, 7, 8]]
    for made in calls:
        expected = plain_logprobs(tiny_model(), made.prompt_ids, made.completion_ids)
        assert scores(made) == pytest.approx(expected.tolist(), abs=1e-4)


BITS = st.lists(st.integers(0, 1), min_size=1, max_size=4)


@given(st.lists(st.tuples(BITS, BITS), max_size=12))
def test_only_texts_that_start_no_other_are_requested(pairs):
    prompts = Trie(token_array())
    calls = [call(prompts.add(prompt), reply) for prompt, reply in pairs]
    chains = module._chains(calls)
    texts = {bytes(prompt + reply) for prompt, reply in pairs}
    wanted = [text for text in texts if sum(other.startswith(text) for other in texts) == 1]
    assert sorted(bytes(ids[:]) for ids, _ in chains) == sorted(wanted)
    assert sorted(id(made) for _, chain in chains for made in chain) == sorted(map(id, calls))
    for ids, chain in chains:
        assert all(bytes(ids[:]).startswith(bytes(c.prompt_ids + c.completion_ids)) for c in chain)


@async_test
async def test_padding_that_it_lacks_and_a_token_that_fills_its_context_are_marked(tmp_path):
    async with teaching(save_tiny_model(tmp_path, vocab_size=264), "--max-model-len", "5") as (teacher, _):
        await teacher.score([[made := call([287, 6], [7, 280, 9])]])
    known, padding, last = scores(made)
    assert -20 < known < 0 and padding == -math.inf and math.isnan(last)


@async_test
async def test_a_passing_failure_is_retried_and_a_lasting_one_is_the_teachers(model_dir, monkeypatch, caplog):
    monkeypatch.setattr(module, "RETRY_WAITS_S", (0, 0))
    async with teaching(model_dir) as (teacher, server):
        server.failures["/v1/completions"], server.failure_status = 2, 524  # a proxy's timeout
        await teacher.score([[made := call([5], [6])]])
        assert scores(made)[0] < 0 and caplog.text.count("Trying again") == 1
        await server.crash()
        with pytest.raises(RunError, match=f"The teacher .* at {server.url} did not answer.*not trained"):
            await teacher.score([[made]])


@async_test
async def test_its_key_comes_from_the_environment(model_dir, monkeypatch):
    monkeypatch.setenv(module.KEY_VARIABLE, "right\n")
    async with teaching(model_dir, "--api-key", "right", path="") as (teacher, _):
        assert teacher.max_context == 2048


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--api-key", "k"], {}, "Put its key in ETUDE_TEACHER_KEY"),
        ([], {"model": "big"}, "teacher.model is 'big', but .* serves"),
        ([], {"path": "/other"}, "status 404.*correct teacher.url"),
        (["--logprobs-mode", "raw_logits"], {}, "no log-probabilities.*--logprobs-mode"),
    ],
)
@async_test
async def test_a_wrong_server_is_refused_at_the_start(model_dir, flags, settings, message):
    with pytest.raises(ConfigError, match=message):
        async with teaching(model_dir, *flags, **settings):
            pass


@async_test
async def test_another_vocabulary_is_refused_by_its_first_other_token(tmp_path):
    file = save_tiny_model(tmp_path) / "tokenizer.json"
    file.write_text(
        file.read_text().replace('"cd"', '"dc"').replace('"c",\n        "d"', '"d",\n        "c"')
    )
    with pytest.raises(
        ConfigError, match=f"{tmp_path} at .* another vocabulary.*259 is 'cd' for the student and 'dc'"
    ):
        async with teaching(tmp_path):
            pass
