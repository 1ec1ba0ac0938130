"""What a piece of a tree needs from the trunks above it, and the gradients that it leaves for them."""

from typing import Any

import torch
from torch import Tensor

from etude.learner.tree import Tree


class _Extend(torch.autograd.Function):
    """Writes a piece's rows after its prefix's, as a KV cache does, so that no pass copies the prefix."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, rows: Tensor, gradients: Tensor | None, tree: Tree) -> Tensor:
        ctx.gradients, ctx.prefix, ctx.trunk = gradients, tree.prefix, tree.trunk
        rows[tree.prefix : tree.prefix + len(own)] = own
        return rows[: tree.prefix + len(own)].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.gradients[: ctx.prefix] += gradient[: ctx.prefix]
        own, from_below = gradient[ctx.prefix :].clone(), ctx.gradients[ctx.prefix : ctx.prefix + ctx.trunk]
        own[: ctx.trunk] += from_below
        from_below.zero_()
        return own, None, None, None


class PrefixStore:
    """Holds one line of trunks from the root, so it grows with the longest call and not with the tree."""

    def __init__(self, longest: int = 0, largest_piece: int = 0) -> None:
        self._longest, self._largest_piece = longest, largest_piece
        self._rows: dict[str, Tensor] = {}  # keys or values, by position
        self._gradients: dict[str, Tensor] = {}
        self._states: dict[tuple[str, int], Tensor] = {}  # of recurrent layers, at each trunk's end

    def extend(self, name: str, own: Tensor, tree: Tree) -> Tensor:
        """The prefix's rows and then the tree's. The trunk's get the gradients that pieces below it left."""
        if name not in self._rows:
            self._rows[name] = own.new_empty(self._longest + self._largest_piece, *own.shape[1:])
        if own.requires_grad and name not in self._gradients:
            self._gradients[name] = own.new_zeros(self._longest, *own.shape[1:])
        extended: Tensor = _Extend.apply(own, self._rows[name], self._gradients.get(name), tree)
        return extended

    def state(self, name: str, tree: Tree, *inputs: Tensor) -> Tensor | None:
        """The state that the tree's roots start from. It needs a gradient only if the layer's `inputs` do.

        Otherwise a piece's backward pass would go deeper than a filler's, and ranks would fall out of step.
        """
        if not tree.prefix:
            return None
        state = self._states[name, tree.prefix]
        return state if any(tensor.requires_grad for tensor in inputs) else state.detach()

    def exchange_state(self, name: str, tree: Tree, state: Tensor) -> Tensor | None:
        """Stores the state at the trunk's end or, in the pass that learns, returns its gradient."""
        end = tree.prefix + tree.trunk
        if torch.is_grad_enabled():
            return self._states.pop((name, end)).grad
        self._states = {
            (other, at): kept
            for (other, at), kept in self._states.items()
            if other != name or at <= tree.prefix
        }
        self._states[name, end] = state.clone().requires_grad_()
        return None
