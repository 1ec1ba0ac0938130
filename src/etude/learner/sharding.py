"""The learner's own copy of a model under FSDP2, for a run with several ranks."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from etude.errors import RunError
from etude.learner.optimizer import Optimizer
from etude.learner.process_group import ProcessGroup
from etude.learner.shard_rounding import gathering_buffers, round_when_gathered
from etude.model.lazy_model import LazyModel, on_device, placeholder
from etude.model.policy import Model, Policy, text_layers, towers
from etude.model.projections import keep_weights_apart
from etude.model.rounding import round_into, round_weight


class Root(nn.Module):
    """FSDP2 gathers the weights outside the layers when this is called, so a whole pass runs inside it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()


def shallow_copy(model: Model) -> Model:
    """Copies no weights: trained ones are new parameters over the same memory, and frozen ones are shared."""
    parameters = {id(p): nn.Parameter(p.data) if p.requires_grad else p for p in model.parameters()}
    return copy.deepcopy(model, parameters)


def shard(model: Model, device: torch.device, dtype: torch.dtype) -> Policy:
    """Shards the trained weights in float32, a layer at a time, so that no device ever holds them all."""
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    for parameter in frozen:
        parameter.data = parameter.data.to(device, dtype)
    layer_types = getattr(model, "_no_split_modules", None) or ()
    layers = (module for module in model.modules() if type(module).__name__ in layer_types)
    trained = (layer for layer in layers if not frozen.issuperset(layer.parameters()))
    return _shard_layers(model, trained, frozen, device, dtype)


@torch.no_grad()
def load_shard(lazy: LazyModel, device: torch.device, dtype: torch.dtype) -> Policy:
    """Shards the frozen weights too, and reads this rank's part of each. Towers are not read."""
    model, unread = lazy.model, lazy.unread()
    keep_weights_apart(model)
    whole = {parameter for name in towers(model) for parameter in model.get_submodule(name).parameters()}
    for parameter in whole:
        parameter.data = placeholder(parameter.shape, device, dtype)
    for scalar in (p for p in model.parameters() if not p.ndim and not p.requires_grad):  # FSDP2 takes none
        scalar.data = on_device(scalar, device, dtype)
        whole.add(scalar)
    policy = _shard_layers(model, text_layers(model), whole, device, dtype)
    for name, tensor in lazy.read(unread):
        own: Any = model.get_parameter(unread[name])
        first_row = 0
        if hasattr(own, "to_local"):
            rows = math.ceil(len(tensor) / dist.get_world_size())
            first_row = rows * dist.get_rank()
            own, tensor = own.to_local(), tensor[first_row:][:rows]
        if policy.masters or own.dtype == tensor.dtype:  # a server rounds an adapter's base to the nearest
            own.copy_(tensor)
        else:  # a KL reference must start with the policy's bits
            round_into(own, tensor, first_row * own.shape[1:].numel())
    return policy


def _shard_layers(
    model: Model,
    layers: Iterable[nn.Module],
    whole: set[nn.Parameter],
    device: torch.device,
    dtype: torch.dtype,
) -> Policy:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    root = Root(model.eval())
    for unit in [*layers, root]:
        for parameter in unit.parameters():
            if parameter not in whole and type(parameter) is nn.Parameter:
                parameter.data = on_device(
                    parameter, device, torch.float32 if parameter.requires_grad else dtype
                )
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True, ignored_params=whole)
    masters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if dtype != torch.float32:
        for master in masters.values():
            round_when_gathered(master, dtype)
    return Policy(model, masters, root)


def check_fsdp(device: torch.device, dtype: torch.dtype) -> None:
    """Etude relies on two things that FSDP2 does not promise, so each run tries them first."""
    require_gradients_in_place(device, dtype)
    require_own_rounding(device, dtype)


@torch.no_grad()
def require_own_rounding(device: torch.device, dtype: torch.dtype) -> None:
    """If FSDP2 ignored `round_when_gathered`, the learner would not have the sampler's weights."""
    master = torch.full((2 * dist.get_world_size() - 1, 64), 1 / 3, device=device)  # the last shard is padded
    model = nn.ParameterList([master])
    root = shard(model, device, dtype).root
    assert root
    if not torch.equal(root(lambda: model[0].clone()), round_weight(master, dtype)):
        raise RunError(
            f"FSDP2 in torch {torch.__version__} does not let Etude round the weights, which training on "
            "several devices relies on. Upgrade Etude, or install torch 2.13."
        )


def require_gradients_in_place(device: torch.device, dtype: torch.dtype) -> None:
    """The optimiser holds each gradient's memory, and would step on zeros if FSDP2 summed anywhere else."""
    size = dist.get_world_size()
    policy = shard(nn.Linear(1, size, bias=False), device, dtype)
    assert policy.root
    optimizer = Optimizer(policy, ProcessGroup(size))
    for _ in range(2):
        policy.root(lambda: policy.model(torch.ones(1, device=device, dtype=dtype)).sum()).backward()
    if not math.isclose(optimizer.gradient_norm(), 2 * math.sqrt(size), rel_tol=1e-3):
        raise RunError(
            f"FSDP2 in torch {torch.__version__} does not add gradients in place, which training on several "
            "devices relies on. Upgrade Etude, or install torch 2.13."
        )


@torch.no_grad()
def refresh(whole: Model, sharded: Policy) -> None:
    """Copies the learner's weights into the sampler's, in place, so that its CUDA graphs stay valid."""
    for name, master in sharded.masters.items():
        parameter = whole.get_parameter(name)
        gathered, own = gathering_buffers(master, parameter.dtype)
        dist.all_gather_into_tensor(gathered, own)
        parameter.copy_(gathered[: len(parameter)])
