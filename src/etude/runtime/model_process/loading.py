"""Plans a rank's memory, refuses what cannot fit, and loads the rank for its role."""

from collections.abc import Callable
from pathlib import Path

from etude.errors import ConfigError
from etude.learner.network import PassContext
from etude.learner.process_group import ProcessGroup
from etude.model import four_bit
from etude.model.device import choose_device, compute_dtype, free_memory
from etude.model.files import empty_model, runs_in_four_bits
from etude.model.sizes import ModelSizes
from etude.processes.machine import available_memory
from etude.runtime.model_process.loader import explaining_teacher_errors, source_options
from etude.runtime.model_process.memory_plan import RankSetup, plan_memory
from etude.runtime.model_process.parts import Parts
from etude.runtime.model_process.protocol import LoadRequest
from etude.runtime.model_process.whole_loader import WholeLoader

_CONTEXT_WHEN_UNSTATED = 32768


def load_parts(
    request: LoadRequest, on_progress: Callable[[], None], process_group: ProcessGroup | None = None
) -> Parts:
    """With `process_group`, however many, the learner is sharded."""
    plan = plan_memory(_rank_setup(request, process_group))
    context = PassContext(process_group=process_group or ProcessGroup(), on_progress=on_progress)
    if plan.setup.only_shard:
        from etude.runtime.model_process.shard_loader import ShardLoader  # FSDP2 is slow to import

        return ShardLoader(request, plan, context).load()
    return WholeLoader(request, plan, context).load()


def _rank_setup(request: LoadRequest, process_group: ProcessGroup | None) -> RankSetup:
    group, device = process_group or ProcessGroup(), choose_device(request.device, request.gpu)
    sizes = ModelSizes.of(empty_model(request.first_weights, **source_options(request)), request.lora_targets)
    is_quantized = bool(request.quantization) or (
        not request.trainable and runs_in_four_bits(request.first_weights)
    )
    if is_quantized:
        four_bit.require_library()
        is_merged = request.trainable or not runs_in_four_bits(request.path)
        if request.quantization and is_merged and four_bit.is_marked(Path(request.path)):
            raise ConfigError(
                f"{request.path} was trained on 4-bit weights, and quantizing it again would round that "
                "training away. Remove model.quantization, or resume or serve the run itself."
            )
        if not sizes.quantizable:
            raise ConfigError(
                "This model has no linear layer that can be held in 4 bits, since its inputs must be a "
                "multiple of 64. Remove model.quantization."
            )
    teacher = None
    if request.trainable and request.teacher_path:
        with explaining_teacher_errors(request.teacher_path):
            empty = empty_model(request.teacher_path, trust_remote_code=request.trust_remote_code)
            teacher = ModelSizes.of(empty)
    sharing = request.ranks_on_machine if device.type == "cpu" else 1
    # Ranks must have one plan, so each takes the least that any of them has.
    free, host_free = (-int(group.max(-own)) for own in (free_memory(device) // sharing, available_memory()))
    return RankSetup(
        sizes,
        device,
        compute_dtype(device),
        free,
        host_free,
        _context_length(request.max_context, sizes.context_limit),
        trains=request.trainable,
        lora_rank=request.lora[0] if request.lora else 0,
        four_bit=is_quantized,
        has_kl=request.trainable and bool(request.train.kl_coef),
        has_critic=request.trainable and request.train.has_critic,
        teacher=teacher,
        optimizer_state=request.train.optimizer_state,
        micro_batch_tokens=request.train.micro_batch_tokens,
        sharded=bool(process_group),
        on_servers=request.on_servers,
        keep_whole=request.keep_whole,
        ranks=group.size,
        ranks_on_machine=request.ranks_on_machine,
    )


def _context_length(wanted: int | None, limit: int | None) -> int:
    if limit and wanted and wanted > limit:
        raise ConfigError(f"model.max_context is {wanted}; lower it to the model's {limit} or less.")
    return wanted or limit or _CONTEXT_WHEN_UNSTATED
