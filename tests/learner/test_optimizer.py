import pytest
import torch

from etude.learner.batch import OptimizerSettings
from etude.learner.optimizer import Optimizer
from etude.learner.process_group import ProcessGroup
from etude.model.policy import place
from etude.model.projections import make_contiguous
from etude.model.rounding import round_weight


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernel_takes_the_steps_of_pytorchs_adamw(device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")

    def train(use_kernels):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(37, 41), torch.nn.Linear(37, 5))
        policy = place(model, torch.device(device), torch.bfloat16, trainable=True)
        make_contiguous([model[1].weight, model[0].weight])
        optimizer = Optimizer(policy, ProcessGroup(), use_kernels)
        assert optimizer._uses_kernel == use_kernels
        for scale in (1.0, 1e-3, float("nan"), 0.1):  # clipped, not clipped, and skipped
            for master in policy.masters.values():
                master.grad += scale * torch.randn_like(master)
            optimizer.step(OptimizerSettings(1e-2, 2.0, weight_decay=0.1))
        for name, master in policy.masters.items():
            assert not master.grad.any()
            assert torch.equal(model.get_parameter(name), round_weight(master, torch.bfloat16)), name
        return policy.masters | optimizer.state

    torch.testing.assert_close(train(True), train(False), atol=1e-7, rtol=1e-5)
