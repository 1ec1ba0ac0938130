"""Rounding to bfloat16 keeps small updates, and gives the same bits wherever it is done."""

import pytest
import torch
from support import hub
from support.batches import OBJECTIVE, as_batch, make_learner, random_forest
from support.models import tiny_model
from support.policies import CPU, ON_GPU, Backend, plain_logprobs

from etude.learner.batch import OptimizerSettings, TrainBatch
from etude.model import rounding
from etude.model.files import load_model
from etude.model.rounding import round_into, round_weight
from etude.runtime.model_process import loading, whole_loader
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.snapshot import Snapshot
from etude.runtime.model_process.trial import choose_path
from etude.store.layout import PROGRESS_FILE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LARGEST = torch.finfo(torch.float32).max


def rounded(master):
    return round_weight(master, torch.bfloat16)


def bits(weight):
    return weight.cpu().view(torch.int16)


@pytest.mark.parametrize("start", [1.5, -1.5])
@pytest.mark.parametrize("share", [0.002, 0.3, -0.01, -0.9])
def test_the_share_of_weights_that_move_is_the_share_of_the_way_that_the_masters_moved(start, share):
    step = 2**-7
    moved = (rounded(torch.full((1024, 1024), start + share * step)).double() - start) / step
    assert set(moved.unique().tolist()) == {0, share / abs(share)}
    assert moved.mean().item() == pytest.approx(share, rel=0.05)
    for means in (moved.mean(0), moved.mean(1)):  # no row or column is favoured
        assert means.var().item() == pytest.approx(moved.var().item() / 1024, rel=0.2)


def test_a_weight_on_the_grid_stays_and_a_finite_one_stays_finite():
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).repeat(4)
    numbers, result = ~every.isnan(), rounded(every.float())
    assert torch.equal(bits(result[numbers]), bits(every[numbers])) and result[~numbers].isnan().all()
    assert rounded(every) is every
    assert rounded(torch.tensor([LARGEST, -LARGEST]).repeat(50)).isfinite().all()
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert rounded(nans.repeat(50)).isnan().all()


@pytest.mark.parametrize("device", DEVICES)
def test_chunks_strides_and_the_device_change_no_bit(device, monkeypatch):
    torch.manual_seed(0)
    master = torch.randn(3, 7, 50).half().float()
    expected = bits(rounded(master))
    for chunk in (32, 128, 800):
        monkeypatch.setattr(rounding, "_CHUNK", chunk)
        for same in (master, master.mT.contiguous().mT, master.half()):
            assert torch.equal(bits(rounded(same.to(device))), expected)
    assert rounded(master[0, 0, 0]) == rounded(master)[0, 0, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("start", [0, 4099, 2**31 - 1024, 2**32 + 16])
def test_the_kernel_rounds_as_torch_does(device, start):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
    from etude.model.kernels import adam

    torch.manual_seed(0)
    edges = torch.tensor([0.0, 1e-40, 1.0, torch.finfo(torch.bfloat16).max, LARGEST, torch.inf, torch.nan])
    anything = torch.randint(-(2**31), 2**31, (5000,)).int().view(torch.float32)
    master = torch.cat([edges.repeat(20), -edges.repeat(20), anything]).to(device)
    weight, expected = torch.zeros_like(master).bfloat16(), torch.zeros(len(master)).bfloat16()
    state = (torch.zeros_like(master) for _ in range(3))
    settings = torch.optim.AdamW([master], lr=0).param_groups[0]
    adam.adam_step([(start, (master, *state, weight))], settings, 1, 1.0)
    adam.round_into(alone := torch.zeros_like(weight), master, start)
    round_into(expected, master.cpu(), start)
    assert torch.equal(bits(weight), bits(expected)) and torch.equal(bits(alone), bits(expected))


@pytest.mark.parametrize(
    "backend", [pytest.param(Backend("cpu", torch.bfloat16, False, 0, 0), id="cpu"), *ON_GPU]
)
def test_small_updates_lower_the_loss_as_they_do_in_float32(backend):
    """The loss is measured in float32, because bfloat16's activations would add noise of their own."""

    def gain(backend):
        policy, decoder, reference = backend.take(tiny_model().bfloat16().float())
        batch = as_batch(random_forest(reference, 0, 8))

        @torch.no_grad()
        def objective():
            reference.load_state_dict(policy.model.state_dict())
            return sum(
                e.advantage
                * plain_logprobs(reference, e.prompt_ids, e.completion_ids, OBJECTIVE.temperature)
                .sum()
                .item()
                for e in batch.examples
            )

        before, learner = objective(), make_learner(policy, decoder)
        for _ in range(4):
            assert learner.learn(TrainBatch([batch], OptimizerSettings(3e-6, 1.0), OBJECTIVE)).updates == 1
        return objective() - before

    expected = gain(CPU)
    assert expected > 0 and gain(backend) == pytest.approx(expected, rel=0.15)


@pytest.fixture
def load_in_bfloat16(monkeypatch):
    monkeypatch.setattr(loading, "compute_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(whole_loader, "choose_path", lambda model, **_: choose_path(model, False))

    def load(path, trainable, **options):
        return loading.load_parts(LoadRequest(str(path), "cpu", 128, trainable, **options), lambda: None)

    return load


@pytest.mark.parametrize("lora", [None, (2, 4.0)], ids=["whole", "lora"])
def test_a_resume_and_an_evaluation_have_the_weights_that_sampled(
    lora, load_in_bfloat16, model_dir, tmp_path
):
    trained = load_in_bfloat16(model_dir, True, lora=lora)
    batch = as_batch(random_forest(tiny_model(), 0, 4))
    assert trained.learner.learn(TrainBatch([batch], OptimizerSettings(1e-5, 1.0), OBJECTIVE)).updates == 1
    Snapshot.of(trained.learner).write(tmp_path)
    (tmp_path / PROGRESS_FILE).touch()
    expected = trained.whole.policy.model.state_dict()
    for parts in (
        load_in_bfloat16(model_dir, True, lora=lora, checkpoint=tmp_path),
        load_in_bfloat16(tmp_path, False),
    ):
        torch.testing.assert_close(parts.whole.policy.model.state_dict(), expected, atol=0, rtol=0)


def test_an_adapters_base_is_rounded_as_its_servers_round_it(load_in_bfloat16, model_dir):
    model = load_in_bfloat16(model_dir, True, lora=(2, 4.0), on_servers=True).whole.policy.model
    assert torch.equal(model.lm_head.weight, tiny_model().lm_head.weight.bfloat16())


@pytest.mark.parametrize("trainable", [True, False])
def test_a_tower_is_rounded_as_transformers_rounds_it(trainable, load_in_bfloat16, tmp_path):
    folder = hub.save_as_on_the_hub(tmp_path, "qwen3_5")
    stored = load_model(str(folder), torch.float32).model.visual.state_dict()
    assert any(not torch.equal(rounded(tensor), tensor.bfloat16()) for tensor in stored.values())
    tower = load_in_bfloat16(folder, trainable).whole.policy.model.model.visual.state_dict()
    torch.testing.assert_close(tower, {name: t.bfloat16() for name, t in stored.items()}, atol=0, rtol=0)
