"""AdamW on float32 master weights. At a rate of 1e-6, most updates would round to nothing in bfloat16."""

import functools
import math
from collections import defaultdict

import torch
from torch import Tensor

from etude.learner.batch import OptimizerSettings
from etude.learner.process_group import ProcessGroup
from etude.model.policy import Policy
from etude.model.projections import TOTAL_GRADIENT


def _accumulate(total: Tensor, parameter: Tensor) -> None:
    total.add_(parameter.grad)  # type: ignore[arg-type]
    parameter.grad = None


def _local(tensor: Tensor) -> Tensor:
    """This rank's part, over the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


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
        for name, master, part in zip(
            names, masters, masters[0].new_zeros(sum(sizes)).split(sizes), strict=True
        ):
            gradients[name] = part.view(master.shape) if master.is_contiguous() else torch.zeros_like(master)
    return gradients


class Optimizer:
    """Takes all its memory at once, so that what is left can be given to the cache and to activations."""

    def __init__(self, policy: Policy, process_group: ProcessGroup, use_kernels: bool = False) -> None:
        self._process_group = process_group
        self._gradients: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._kernel_tensors: list[tuple[Tensor, ...]] = []
        self.state: dict[str, Tensor] = {}  # the live tensors, by parameter name
        parts = {name: _local(master) for name, master in policy.masters.items()}
        self._adam = torch.optim.AdamW(list(parts.values()), fused=True)
        totals = _zero_gradients(policy)
        for name, master in policy.masters.items():
            master.grad = totals[name]
            parts[name].grad = gradient = _local(master.grad)
            self._gradients.append(gradient)
            state = {
                "step": gradient.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
            self._adam.state[parts[name]] = {kind: _local(tensor) for kind, tensor in state.items()}
            self.state |= {f"{name}/{kind}": tensor for kind, tensor in state.items()}
            if (parameter := policy.model.get_parameter(name)) is not master:
                parameter.register_post_accumulate_grad_hook(functools.partial(_accumulate, gradient))
                self._copies.append((parameter, master))
                if use_kernels and parameter.is_cuda:
                    setattr(parameter, TOTAL_GRADIENT, gradient)
                self._kernel_tensors.append(
                    (master, gradient, state["exp_avg"], state["exp_avg_sq"], parameter)
                )
        self._uses_kernel = (
            use_kernels
            and len(self._kernel_tensors) == len(parts)
            and all(tensor.is_contiguous() for own in self._kernel_tensors for tensor in own)
        )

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
        if self._uses_kernel:
            from etude.model.kernels.adam import adam_step

            steps = [state["step"] for state in self._adam.state.values()]
            adam_step(self._kernel_tensors, self._adam.param_groups[0], int(steps[0]) + 1, clip)
            torch._foreach_add_(steps, 1)
            return norm
        if clip < 1:
            torch._foreach_mul_(self._gradients, clip)
        self._adam.step()
        self.refresh_working_weights()
        self.discard_gradients()
        return norm

    @torch.no_grad()
    def refresh_working_weights(self) -> None:
        for parameter, master in self._copies:
            parameter.copy_(master)

    def discard_gradients(self) -> None:
        torch._foreach_zero_(self._gradients)
        for parameter, _ in self._copies:
            parameter.grad = None

    def reset(self) -> None:
        torch._foreach_zero_([_local(tensor) for tensor in self.state.values()])
