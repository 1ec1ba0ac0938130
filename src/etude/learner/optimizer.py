"""AdamW on float32 master weights. At a rate of 1e-6, most updates would round to nothing in bfloat16."""

import functools
import math

import torch
from torch import Tensor

from etude.model.policy import Policy


def _accumulate(total: Tensor, parameter: Tensor) -> None:
    total.add_(parameter.grad)  # type: ignore[arg-type]
    parameter.grad = None


class Optimizer:
    """Takes all its memory at once, so that what is left can be given to the cache and to activations."""

    def __init__(self, policy: Policy) -> None:
        self._masters = policy.masters
        self._gradients = [torch.zeros_like(master) for master in policy.masters.values()]
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._adam = torch.optim.AdamW(list(policy.masters.values()), weight_decay=0.0, fused=True)
        for (name, master), gradient in zip(policy.masters.items(), self._gradients, strict=True):
            master.grad = gradient
            self._adam.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
            if (parameter := policy.model.get_parameter(name)) is not master:
                parameter.register_post_accumulate_grad_hook(functools.partial(_accumulate, gradient))
                self._copies.append((parameter, master))

    def gradient_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm(self._gradients))

    @torch.no_grad()
    def step(self, lr: float, max_norm: float) -> float:
        """Returns the gradient's norm. If that is not finite, nothing changes."""
        norm = self.gradient_norm()
        if math.isfinite(norm):
            if norm > max_norm:
                torch._foreach_mul_(self._gradients, max_norm / norm)
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            for parameter, master in self._copies:
                parameter.copy_(master)
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        torch._foreach_zero_(self._gradients)
        for parameter, _ in self._copies:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by parameter name."""
        return {
            f"{name}/{kind}": tensor
            for name, master in self._masters.items()
            for kind, tensor in self._adam.state[master].items()
        }

    def reset(self) -> None:
        torch._foreach_zero_(list(self.state().values()))
