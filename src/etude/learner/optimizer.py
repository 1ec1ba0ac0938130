"""AdamW on float32 master weights. At a rate of 1e-6, most updates would round to nothing in bfloat16."""

import functools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from etude.learner.batch import OptimizerSettings
from etude.learner.offload import Offload
from etude.learner.process_group import ProcessGroup
from etude.model.pinned import pinned_zeros
from etude.model.policy import Policy
from etude.model.projections import TOTAL_GRADIENT
from etude.model.rounding import round_into


def _accumulate(total: Tensor, parameter: Tensor) -> None:
    total.add_(parameter.grad)  # type: ignore[arg-type]
    parameter.grad = None


def _local(tensor: Tensor) -> Tensor:
    """This rank's part, over the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _host_zeros(master: Any, device: torch.device) -> Tensor:
    """For a sharded master it is sharded too, which is what a checkpoint needs."""
    zeros = pinned_zeros(_local(master).shape, device)
    if not hasattr(master, "to_local"):
        return zeros
    # `DTensor.from_local` would move it to the device.
    sharded: Tensor = type(master)(zeros, master._spec, requires_grad=False)
    return sharded


def _zero_gradients(policy: Policy) -> dict[str, Tensor]:
    """Weights that lie side by side, to take one product, have their gradients side by side too."""
    gradients, by_storage = {}, defaultdict(list)
    for name, master in policy.masters.items():
        if (parameter := policy.model.get_parameter(name)) is master:
            gradients[name] = torch.zeros_like(master)
        else:
            by_storage[parameter.untyped_storage().data_ptr()].append((parameter.data_ptr(), name, master))
    for neighbours in by_storage.values():
        _, names, masters = zip(*sorted(neighbours), strict=True)
        sizes = [master.numel() for master in masters]
        whole = masters[0].new_zeros(sum(sizes), device=policy.model.get_parameter(names[0]).device)
        for name, master, part in zip(names, masters, whole.split(sizes), strict=True):
            gradients[name] = part.view(master.shape) if master.is_contiguous() else torch.zeros_like(master)
    return gradients


class Optimizer:
    """Takes all its memory at once, so that what is left can be given to the cache and to activations."""

    def __init__(self, policy: Policy, process_group: ProcessGroup, use_kernels: bool = False) -> None:
        self._process_group = process_group
        self._gradients: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        # Each master, its gradient, Adam's averages and the working weight, if that is not the master.
        self._rows: list[tuple[Tensor, ...]] = []
        self.state: dict[str, Tensor] = {}  # the live tensors, by parameter name
        parts = {name: _local(master) for name, master in policy.masters.items()}
        self._adam = torch.optim.AdamW(list(parts.values()), fused=True)
        totals = _zero_gradients(policy)
        for name, master in policy.masters.items():
            parameter, gradient = policy.model.get_parameter(name), _local(totals[name])
            if parameter is master or not policy.state_on_host:
                master.grad, parts[name].grad = totals[name], gradient
            self._gradients.append(gradient)
            mean, square = (
                _host_zeros(master, gradient.device) if policy.state_on_host else torch.zeros_like(master)
                for _ in range(2)
            )
            state = {"step": gradient.new_zeros(()), "exp_avg": mean, "exp_avg_sq": square}
            self._adam.state[parts[name]] = {kind: _local(tensor) for kind, tensor in state.items()}
            self.state |= {f"{name}/{kind}": tensor for kind, tensor in state.items()}
            row = (parts[name], gradient, _local(mean), _local(square))
            self._rows.append(row if parameter is master else (*row, parameter))
            if parameter is not master:
                parameter.register_post_accumulate_grad_hook(functools.partial(_accumulate, gradient))
                self._copies.append((parameter, master))
                if use_kernels and parameter.is_cuda:
                    setattr(parameter, TOTAL_GRADIENT, gradient)
        self._uses_kernel = (
            use_kernels
            and len(self._copies) == len(parts)
            and all(tensor.is_contiguous() for row in self._rows for tensor in row)
        )
        self._offload = None
        if policy.state_on_host:
            on_host = (0, 2, 3) if self._copies else (2, 3)
            self._offload = Offload(self._rows, on_host, self._gradients[0].device)

    def gradient_norm(self) -> float:
        own = float(torch.nn.utils.get_total_norm([g for g in self._gradients if g.numel()]))
        return math.sqrt(self._process_group.sum(own * own)[0])

    @torch.no_grad()
    def step(self, settings: OptimizerSettings) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes."""
        norm = self.gradient_norm()
        if not math.isfinite(norm):
            self.discard_gradients()
            return norm
        clip = settings.max_grad_norm / norm if norm > settings.max_grad_norm else 1.0
        self._adam.param_groups[0].update(lr=settings.lr, weight_decay=settings.weight_decay)
        steps = [state["step"] for state in self._adam.state.values()]
        if self._uses_kernel:
            from etude.model.kernels.adam import adam_step

            chunks = self._offload or ((0, row) for row in self._rows)
            adam_step(chunks, self._adam.param_groups[0], int(steps[0]) + 1, clip)
            torch._foreach_add_(steps, 1)
            return norm
        if clip < 1:
            torch._foreach_mul_(self._gradients, clip)
        if self._offload:
            for start, chunk in self._offload:
                self._step_chunk(steps[0], start, *chunk)
            torch._foreach_add_(steps, 1)
        else:
            self._adam.step()
            self.refresh_working_weights()
        self.discard_gradients()
        return norm

    def _step_chunk(
        self,
        steps_taken: Tensor,
        start: int,
        master: Tensor,
        gradient: Tensor,
        mean: Tensor,
        square: Tensor,
        working: Tensor | None = None,
    ) -> None:
        """What `AdamW.step` does for each tensor. It counts the step, so it is given a copy of the count."""
        group = self._adam.param_groups[0]
        options = {
            name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")
        }
        options["beta1"], options["beta2"] = group["betas"]
        adamw([master], [gradient], [mean], [square], [], [steps_taken.clone()], **options)
        if working is not None:
            round_into(working, master, start)

    def refresh_working_weights(self) -> None:
        for parameter, master in self._copies:
            round_into(parameter, master)

    def discard_gradients(self) -> None:
        torch._foreach_zero_(self._gradients)
        for parameter, _ in self._copies:
            parameter.grad = None

    def reset(self) -> None:
        torch._foreach_zero_([_local(tensor) for tensor in self.state.values()])
