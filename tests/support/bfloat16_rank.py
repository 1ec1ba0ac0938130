"""`python -m support.bfloat16_rank` is a model process that takes a GPU's type and options on a CPU too."""

import torch
from torch.distributed.fsdp import FSDPModule

from etude.learner.batch import Example, TrainStats
from etude.learner.heads import LogprobHead, values
from etude.runtime.model_process import loading, server, shard_loader, whole_loader
from etude.runtime.model_process.memory_plan import MemoryPlan
from etude.runtime.model_process.shard_trial import choose_sharded_path
from etude.runtime.model_process.trial import choose_path


def copy_of(tensor):
    return tensor.detach().to("cpu", copy=True)


def weights_in_a_pass(network, head):
    policy, seen = network.policy, {}

    def note(*_):
        for name in policy.masters:
            if not hasattr(weight := policy.model.get_parameter(name), "to_local"):
                seen[name] = copy_of(weight)

    units = [module for module in policy.root.modules() if isinstance(module, FSDPModule)]
    hooks = [unit.register_forward_pre_hook(note) for unit in units]
    network.read([Example([5, 6, 7], [8, 9])], head, TrainStats())
    for hook in hooks:
        hook.remove()
    return seen


def dump_weights(self, file):
    """For each holder of weights: its own, and the whole masters that they come from."""
    learner, whole, found = self._parts.learner, self._parts.whole, {}
    for role, network, head in [("actor", learner.actor, LogprobHead()), ("critic", learner.critic, values)]:
        if network:
            masters = {n: copy_of(m.detach().full_tensor()) for n, m in network.policy.masters.items()}
            found[role] = (weights_in_a_pass(network, head), masters)
    if whole:
        masters = found["actor"][1]
        found["sampler"] = ({n: copy_of(whole.policy.model.get_parameter(n)) for n in masters}, masters)
    torch.save(found, file)


if __name__ == "__main__":
    loading.compute_dtype = lambda _: torch.bfloat16
    loading.plan_memory = lambda setup: MemoryPlan(setup, setup.optimizer_state == "host")
    # No kernels on a CPU, where Triton's interpreter is slow.
    whole_loader.choose_path = lambda model, **_: choose_path(model, model.device.type == "cuda")
    shard_loader.choose_sharded_path = lambda policy, small, group, _: choose_sharded_path(
        policy, small, group, policy.device.type == "cuda"
    )
    server.ModelServer.dump_weights = dump_weights
    server.main()
