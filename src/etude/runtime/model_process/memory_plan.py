"""Works out, before any weight is read, what a rank keeps on its device and on the host."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from etude.errors import RunError
from etude.learner.micro_batch import gathering_bytes, largest_pass, pass_overhead, tokens_that_fit
from etude.model.four_bit import BYTES_PER_WEIGHT
from etude.model.sizes import ModelSizes
from etude.sampler.embedded.paged import cache_room

_GIB = 2**30
_CUDA_LIBRARIES = _GIB // 2  # cuBLAS, kernels and graphs take this outside PyTorch's allocator
_FEWEST_TOKENS = 128  # in a pass and in the cache. With less, nothing useful runs
_EFFICIENT_TOKENS = 2048  # in a pass. Smaller ones wait for the host, and cut most calls into pieces
_WORTHWHILE_GAIN = 1.25  # in the size of a pass, for the time that the state takes to cross the bus
_SUGGESTED_RANK = 16
_SUGGESTED_DEVICES = (2, 4, 8, 16, 32, 64)
_DEVICES_ON_A_MACHINE = 8
_MOST_SUGGESTIONS = 4


@dataclass(frozen=True)
class RankSetup:
    """What one rank is asked to hold, and the bytes that are free for it."""

    model: ModelSizes
    device: torch.device
    dtype: torch.dtype
    free: int
    host_free: int  # shared by the ranks of the machine
    context: int
    trains: bool = True
    lora_rank: int = 0
    four_bit: bool = False
    has_kl: bool = False
    has_critic: bool = False
    teacher: ModelSizes | None = None
    optimizer_state: str = "auto"
    micro_batch_tokens: int | None = None
    sharded: bool = False
    ranks: int = 1
    ranks_on_machine: int = 1
    on_servers: bool = False
    keep_whole: bool = False

    @property
    def only_shard(self) -> bool:
        """Whether the rank has no whole copy of any network."""
        return self.on_servers and self.sharded and not self.keep_whole


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. The cache and a pass's activations take turns in what `held` leaves of the device."""

    setup: RankSetup
    state_on_host: bool

    @property
    def held(self) -> dict[str, int]:
        """For the whole run."""
        setup, width = self.setup, self.setup.dtype.itemsize
        held = {
            "weights": self._frozen + (0 if setup.only_shard else self._trained * width),
            "gradients": 4 * self._trained // setup.ranks,
            "optimiser": self._optimizer(self._trained),
        }
        if setup.has_kl and not setup.lora_rank:
            held["KL reference"] = self._frozen_bytes(setup.model)
        if setup.has_critic:
            trained, unused_head = self._critic_trained, 0 if setup.model.has_tied_head else setup.model.head
            sharing = setup.ranks if setup.only_shard else 1
            frozen = self._frozen - (unused_head * width // sharing if setup.lora_rank else 0)
            working = 0 if setup.sharded else trained * width
            held["critic"] = frozen + working + 4 * trained // setup.ranks + self._optimizer(trained)
        if setup.teacher:
            held["teacher"] = self._frozen_bytes(setup.teacher)
        return {name: size for name, size in held.items() if size}

    @property
    def host_state(self) -> int:
        """Of this rank. A sharded master stays on the device, where FSDP2 gathers from it in every pass."""
        each = 8 if self.setup.sharded else 12
        return self.state_on_host * each * (self._trained + self._critic_trained) // self.setup.ranks

    @property
    def host_needed(self) -> int:
        """By all the machine's ranks. A save copies the shards, or one device's optimiser, to the host."""
        setup = self.setup
        if setup.device.type == "cpu":  # the model is read in float32, and then quantized
            return setup.ranks_on_machine * 4 * setup.model.weights * setup.four_bit
        each = 12 if setup.sharded else 0 if self.state_on_host else 8
        to_save = each * (self._trained + self._critic_trained) // setup.ranks
        # Each rank reads a layer at a time, and may have to convert its layout.
        to_load = setup.only_shard * 2 * setup.model.largest_layer * setup.dtype.itemsize
        return setup.ranks_on_machine * (self.host_state + max(to_save, to_load))

    @property
    def tokens_kept(self) -> int:
        """Whose activations fit at once. The loader measures this again, on the model itself."""
        return tokens_that_fit(self._left - self._pass_overhead, self._token_bytes)

    @property
    def pass_tokens(self) -> int:
        return min(self.tokens_kept, largest_pass(self.setup.device, self.setup.micro_batch_tokens))

    @property
    def cache_tokens(self) -> int:
        if self.setup.on_servers:
            return 0
        each = self._cached_token_bytes
        return cache_room(self.setup.device, self._left, self.setup.context * each) // each

    @property
    def peak(self) -> int:
        """With a full cache or the largest pass. Both are sized by what is left, so it is a budget."""
        learning = self._pass_overhead + self.pass_tokens * self._token_bytes if self.setup.trains else 0
        return sum(self.held.values()) + max(learning, self.cache_tokens * self._cached_token_bytes)

    @property
    def fits_device(self) -> bool:
        return (self.setup.on_servers or self.cache_tokens >= _FEWEST_TOKENS) and (
            not self.setup.trains or self.tokens_kept >= _FEWEST_TOKENS
        )

    @property
    def fits(self) -> bool:
        return self.fits_device and self.host_needed <= self.setup.host_free

    def describe(self) -> str:
        setup = self.setup
        text = f"{_size(sum(self.held.values()))} of {_size(setup.free)} is held ({self._listed()})"
        if self.state_on_host:
            text += f", with {_size(self.host_state)} of the optimiser's state in host memory"
        uses = [] if setup.on_servers else [f"a cache of {self.cache_tokens:,} tokens"]
        uses += [f"a pass of {self.pass_tokens:,} tokens"] * setup.trains
        text += f". The rest holds {', or '.join(uses)}"
        return f"{text}, for a peak of up to {_size(self.peak)}"

    def describe_shortage(self) -> str:
        setup, doing = self.setup, "Training" if self.setup.trains else "Running"
        if self.fits_device:
            return (
                f"{doing} this model needs {_size(self.host_needed)} of host memory, but "
                f"{_size(setup.host_free)} is free."
            )
        even = ", even with the optimiser on the host" if self.state_on_host else ""
        return (
            f"{doing} this model needs {_size(sum(self.held.values()))} ({self._listed()}) and room to "
            f"work{even}, but {_size(setup.free)} is free on {setup.device}."
        )

    def _listed(self) -> str:
        return ", ".join(f"{name} {_size(size)}" for name, size in self.held.items())

    @property
    def _trained(self) -> int:
        setup = self.setup
        return setup.trains * (setup.lora_rank * setup.model.adapter or setup.model.text_weights)

    @property
    def _critic_trained(self) -> int:
        """Its head has one row."""
        setup = self.setup
        unused_head = 0 if setup.lora_rank or setup.model.has_tied_head else setup.model.head
        return setup.has_critic * (self._trained - unused_head)

    @property
    def _frozen(self) -> int:
        setup = self.setup
        if setup.only_shard:
            return self._frozen_bytes(setup.model) if setup.lora_rank else 0
        count = setup.model.weights - (0 if setup.lora_rank else self._trained)
        packed = setup.four_bit * setup.model.quantizable
        return (count - packed) * setup.dtype.itemsize + int(packed * BYTES_PER_WEIGHT)

    def _frozen_bytes(self, model: ModelSizes) -> int:
        """A rank with only its shard does not load towers."""
        count = model.text_weights // self.setup.ranks if self.setup.only_shard else model.weights
        return count * self.setup.dtype.itemsize

    def _optimizer(self, trained: int) -> int:
        """On the device. An unsharded float32 weight is its own master."""
        setup = self.setup
        has_master = setup.sharded or (setup.dtype != torch.float32 and not self.state_on_host)
        return (4 * has_master + 8 * (not self.state_on_host)) * trained // setup.ranks

    @property
    def _left(self) -> int:
        libraries = _CUDA_LIBRARIES if self.setup.device.type == "cuda" else 0
        return max(0, self.setup.free - libraries - sum(self.held.values()))

    @property
    def _token_bytes(self) -> int:
        return max(1, self.setup.model.activations * self.setup.dtype.itemsize)

    @property
    def _cached_token_bytes(self) -> int:
        return max(1, self.setup.model.keys_values * self.setup.dtype.itemsize)

    @property
    def _pass_overhead(self) -> int:
        setup, width = self.setup, self.setup.dtype.itemsize
        gathering = 0
        if setup.only_shard:
            gathering = gathering_bytes(setup.model, setup.dtype, trains_all=not setup.lora_rank)
            if setup.teacher:
                gathering = max(gathering, gathering_bytes(setup.teacher, setup.dtype, trains_all=False))
        return gathering + pass_overhead(
            setup.device,
            self._left,
            trained_head=0 if setup.lora_rank else setup.model.head * width,
            gathered=(setup.sharded and not setup.only_shard) * setup.model.weights * width,
            dequantized=setup.four_bit * setup.model.largest_quantizable * width,
        )


def plan_memory(setup: RankSetup) -> MemoryPlan:
    """Raises if it does not fit, and names the settings that would."""
    if (plan := _best_plan(setup)).fits:
        return plan
    if setup.keep_whole:
        return plan_memory(replace(setup, keep_whole=False))
    options = [" and ".join(settings) for settings in itertools.islice(_remedies(setup), _MOST_SUGGESTIONS)]
    advice = "Free some memory, or use a smaller model."
    if options:
        lines = "".join(f"\n  {option}" for option in options)
        advice = f"Free some memory, use a smaller model, or use settings that would fit:{lines}"
    raise RunError(f"{plan.describe_shortage()} {advice}")


def _best_plan(setup: RankSetup) -> MemoryPlan:
    on_device, on_host = MemoryPlan(setup, False), MemoryPlan(setup, True)
    if setup.device.type == "cpu" or not setup.trains or setup.optimizer_state == "device":
        return on_device
    if setup.optimizer_state == "host" or not on_device.fits_device:
        return on_host
    wanted = min(_EFFICIENT_TOKENS, setup.micro_batch_tokens or _EFFICIENT_TOKENS)
    gains = on_device.tokens_kept < min(wanted, on_host.tokens_kept / _WORTHWHILE_GAIN)
    return on_host if gains and on_host.fits else on_device


def _remedies(setup: RankSetup) -> Iterator[list[str]]:
    """Each set of changes that fits and has none to spare, the smallest first."""
    changes, found = _changes(setup), list[set[str]]()
    for count in range(1, len(changes) + 1):
        for names in itertools.combinations(changes, count):
            if any(earlier <= set(names) for earlier in found):
                continue
            for choice in itertools.product(*(changes[name].items() for name in names)):
                changed = replace(setup, **{key: new for _, fields in choice for key, new in fields.items()})
                can_train = changed.lora_rank or not (changed.four_bit and changed.trains)
                if can_train and not (changed.four_bit and changed.on_servers) and _best_plan(changed).fits:
                    found.append(set(names))
                    yield [setting for setting, _ in choice]
                    break


def _changes(setup: RankSetup) -> dict[str, dict[str, dict[str, Any]]]:
    """For each thing that may change, the settings to try in order, with what each does to the setup."""
    changes: dict[str, dict[str, dict[str, Any]]] = {}
    if setup.optimizer_state != "auto":
        changes["state"] = {'train.optimizer_state = "auto"': {"optimizer_state": "auto"}}
    if setup.trains and not 0 < setup.lora_rank <= _SUGGESTED_RANK:
        changes["lora"] = {f"model.lora_rank = {_SUGGESTED_RANK}": {"lora_rank": _SUGGESTED_RANK}}
    if not setup.four_bit:
        where = "" if setup.trains else ", with `etude infer`"
        changes["bits"] = {f'model.quantization = "4bit"{where}': {"four_bit": True}}
    if setup.trains and setup.device.type == "cuda":
        changes["devices"] = {
            f"cluster.devices = {ranks}": {
                "sharded": True,
                "ranks": ranks,
                "ranks_on_machine": min(ranks, _DEVICES_ON_A_MACHINE),
            }
            for ranks in _SUGGESTED_DEVICES
            if ranks > setup.ranks
        }
    if setup.trains and not setup.on_servers and setup.device.type == "cuda":
        changes["servers"] = {"sampling servers in [sampler]": {"on_servers": True}}
    if setup.has_kl:
        changes["kl"] = {"train.kl_coef = 0": {"has_kl": False}}
    if setup.has_critic:
        changes["critic"] = {"a train.algorithm with no critic": {"has_critic": False}}
    if setup.teacher:
        changes["teacher"] = {"teacher.url in place of teacher.path": {"teacher": None}}
    return changes


def _size(count: int) -> str:
    return f"{count / _GIB:.1f} GiB" if count >= _GIB / 10 else f"{count / 2**20:.1f} MiB"
