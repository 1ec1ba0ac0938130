"""Replies from healthy servers. `rig.sample` checks every log-probability against transformers."""

import asyncio
import json
import shutil
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines.rig import rig_test
from support.processes import until

from etude.errors import RunError
from etude.sampler.protocol import SampledTokens, SampleRequest
from etude.sampler.remote.sampler import PartialReply


@rig_test
async def test_seeds_decide_the_reply_whether_it_is_streamed_or_not(rig, each_engine):
    await rig.serve()
    sampler = await rig.start()
    reply = await rig.sample(max_tokens=40)
    assert (len(reply.ids), reply.finish_reason, set(reply.versions)) == (40, "length", {0})
    assert (await rig.sample(max_tokens=40, stream=True)).ids == reply.ids
    assert (await rig.sample(max_tokens=40, seed=2)).ids != reply.ids
    assert (await rig.sample(temperature=0)).ids == (await rig.sample(temperature=0, seed=2)).ids
    assert sampler.tokens_sampled == 3 * 40 + 2 * 12
    busy_s = sampler.sample_s
    await asyncio.sleep(0.01)
    assert 0 < busy_s == sampler.sample_s


@rig_test
async def test_sglangs_incremental_stream_gives_the_same_reply(rig):
    rig.engine = "sglang"
    servers = [await rig.serve(), await rig.serve("--incremental-streaming-output")]
    await rig.start()
    first, second = [await rig.sample(stream=True, affinity=group) for group in "ab"]
    assert first.ids == second.ids
    assert all(rig.request().prompt_ids in server.prompts for server in servers)


@rig_test
async def test_only_the_runs_end_tokens_end_a_reply_and_top_k_never_applies(rig, each_engine):
    await rig.serve()
    await rig.start()
    ids = (await rig.sample()).ids
    assert len(set(ids[:6])) == 6
    model = shutil.copytree(rig.model_dir, rig.folder / "model")
    (model / "generation_config.json").write_text(
        json.dumps({"top_k": 2, "top_p": 0.5, "eos_token_id": ids[1]})
    )

    server = await rig.serve(model=model)
    await rig.start(urls=[server.url])
    assert len((await rig.sample()).ids) == 12

    await rig.sampler.stop()
    server.end_ids = set()
    await rig.start(urls=[server.url], end_ids=(ids[5], 10**6))
    for end_ids, length in [((), 6), ((ids[3],), 4)]:
        reply = await rig.sample(end_ids=end_ids)
        assert (reply.ids, reply.finish_reason) == (ids[:length], "stop")


@rig_test
async def test_closing_a_stream_ends_the_request_on_the_server(rig, each_engine):
    server = await rig.serve()
    sampler = await rig.start()
    server.stall_at = 2
    async with aclosing(sampler.sample(rig.request(stream=True))) as pieces:
        assert (await anext(pieces)).finish_reason is None
        assert server.running == 1
    await until(lambda: not server.running)


@rig_test
async def test_groups_are_spread_over_the_servers_and_each_stays_on_one(rig):
    servers = [await rig.serve() for _ in range(3)]
    await rig.start()
    for turn in range(2):
        calls = [(group, [100 + group] * (20 + turn)) for group in range(6) for _ in range(3)]
        await asyncio.gather(*(rig.sample(prompt_ids=ids, affinity=str(n), max_tokens=2) for n, ids in calls))
    groups = [{prompt[0] for prompt in server.prompts[3:]} for server in servers]
    assert [len(each) for each in groups] == [2, 2, 2]
    assert len(set.union(*groups)) == 6


@pytest.mark.parametrize("lora_rank", [None, 4])
@rig_test
async def test_a_cached_prompt_gets_the_new_weights_on_every_server(rig, each_engine, lora_rank):
    servers = [await rig.serve("--enable-lora") for _ in range(2)]
    await rig.start(lora_rank)
    for version in range(3):
        for group in "abab":
            assert set((await rig.sample(affinity=group, max_tokens=2)).versions) == {version}
        servers[0].cache_holders = 2
        await rig.update()
    assert all(server.model.cached_tokens and not server.model.cache for server in servers)
    assert all(len(server.adapters) == bool(lora_rank) for server in servers)
    assert len(list(rig.folder.glob("run/*/*/*.safetensors"))) == 1
    await rig.sampler.stop()
    assert not (rig.folder / "run").exists()


@rig_test
async def test_the_stand_in_has_the_stale_cache_that_those_tests_are_about(rig, monkeypatch):
    server = await rig.serve()
    await rig.start()
    await rig.sample()
    monkeypatch.setattr(server, "clear_cache", lambda: True)
    await rig.update()
    with pytest.raises(AssertionError):
        await rig.sample()


@rig_test
async def test_a_warm_start_sends_new_weights_under_the_same_version(rig):
    await rig.serve("--enable-lora")
    sampler = await rig.start(lora_rank=4)
    before = await rig.sample()
    rig.learner.update()
    del rig.learner.versions[0]
    await sampler.sync_weights(0)
    assert (await rig.sample()).logprobs != before.logprobs


@pytest.mark.parametrize("lora_rank", [None, 4])
@rig_test
async def test_a_reply_goes_on_across_an_update_and_names_the_weights_of_each_token(
    rig, each_engine, lora_rank
):
    server = await rig.serve("--enable-lora")
    sampler = await rig.start(lora_rank)
    server.stall_at = 34
    replies = asyncio.gather(rig.sample(max_tokens=36), rig.sample(max_tokens=36, stream=True))
    await until(lambda: sampler.tokens_sampled == 2 * 33)
    await rig.update()
    assert [reply.versions for reply in await replies] == [[0] * 33 + [1] * 3] * 2


@rig_test
async def test_a_paused_call_waits_for_the_next_weights(rig):
    await rig.serve()
    sampler = await rig.start()
    sampler.pause()
    reply = asyncio.create_task(rig.sample())
    await asyncio.sleep(0.1)
    await rig.update()
    assert set((await reply).versions) == {1}


@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=5), max_size=8), st.integers(1, 20))
def test_a_reply_ends_in_the_same_place_however_it_is_cut_and_never_reuses_a_seed(pieces, max_tokens):
    reply = PartialReply(SampleRequest([99], max_tokens, 1.0, seed=7), end_ids={0})
    reported, seeds = [], []
    for ids in pieces:
        if not reply.finish_reason:
            rest = reply.remaining_request()
            assert (rest.prompt_ids, rest.max_tokens) == ([99, *reported], max_tokens - len(reported))
            seeds.append(rest.seed)
        reply.extend(SampledTokens(ids, [0.0] * len(ids), [0] * len(ids)))
        reported += reply.take_new().ids
    allowed = [token for ids in pieces for token in ids][:max_tokens]
    assert reported == (allowed[: allowed.index(0) + 1] if 0 in allowed else allowed)
    assert reply.finish_reason == (
        "stop" if 0 in allowed else "length" if len(allowed) == max_tokens else None
    )
    assert len(set(seeds)) == len(seeds)


@rig_test
async def test_where_the_whole_model_does_not_fit_a_call_that_needs_it_fails_alone(rig):
    await rig.serve()
    await rig.start()
    rig.learner.has_only_shards = rig.learner.was_asked_for_whole = True
    with pytest.raises(RunError, match="top_logprobs needs the whole model"):
        await rig.sample(top_logprobs=2)
    assert await rig.sample(max_tokens=2)
