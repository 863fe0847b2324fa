"""Decides how a request will run from configs and hardware alone, and refuses whatever can be refused."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from anyreel.config import Given
from anyreel.errors import SettingsError, UnsupportedError
from anyreel.families.base import AttentionShape, Execution, Family
from anyreel.families.prompts import outside_vocabulary
from anyreel.families.speedups import Speedups
from anyreel.kernels import KernelChoice, select_kernel
from anyreel.kernels.linear.build import plan_linears
from anyreel.platforms import Device, fallback_reason
from anyreel.settings import EngineSettings, Request

_EVERY_MODEL_TAKES = {"seed", "num_outputs", "pipeline_options"}
# The rest of the memory is for activations.
_SHARE_FOR_RESIDENT_WEIGHTS = 0.5


@dataclass(frozen=True)
class Plan:
    """What one request will do."""

    model: Mapping[str, Any]
    settings: EngineSettings
    request: Request
    sources: Mapping[str, str]
    execution: Execution
    attention_shape: AttentionShape | None
    kernel: KernelChoice | None
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON-able data: the part of a report that is known beforehand."""
        execution = self.execution
        values = dict(self.settings) | dict(self.request)
        attention = execution.speedups.attention.describe()
        if self.attention_shape and self.kernel:
            attention |= {"tokens": self.attention_shape.tokens, "planned": asdict(self.kernel)}
        return {
            "model": dict(self.model),
            "settings": {
                name: {"value": plain(value), "source": self.sources.get(name, "default")}
                for name, value in values.items()
                if value is not None
            },
            "execution": {
                "device": str(execution.device),
                "dtype": _name(execution.dtype),
                "vae_dtype": _name(execution.vae_dtype),
                "text_encoder": "streamed" if execution.stream_text_encoder else "resident",
                "approximations": execution.speedups.approximations(),
                "reasons": dict(execution.reasons),
            },
            "attention": attention,
            "warnings": list(self.warnings),
        }


def plan_execution(family: Family, settings: EngineSettings, device: Device) -> Execution:
    speedups = Speedups.from_settings(settings)
    device.check(family.name, speedups.quantize)
    reasons = {"device": reason} if settings.device == "auto" and (reason := fallback_reason()) else {}
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
    elif family.float32_reason:
        dtype, reasons["dtype"] = torch.float32, family.float32_reason
    else:
        dtype, reasons["dtype"] = device.fastest_dtype()
    if settings.vae_dtype != "auto":
        vae_dtype = getattr(torch, settings.vae_dtype)
    else:
        vae_dtype = torch.float32 if dtype == torch.float32 else device.defaults().vae_dtype

    weight_bytes = plan_linears(device, dtype, speedups.quantize).bytes_per_weight
    sizes = {
        name: int(component.parameter_count * (vae_dtype.itemsize if component.is_autoencoder else weight_bytes))
        for name, component in family.checkpoint.components.items()
    }
    if family.streams_text_encoder and dtype == torch.float16 and speedups.quantize is None:
        sizes["text_encoder"] *= 2  # It runs in float32.
    memory = device.memory()
    stream = family.streams_text_encoder and sum(sizes.values()) > _SHARE_FOR_RESIDENT_WEIGHTS * memory.available
    if stream:
        reasons["text_encoder"] = f"keeping it would take {_gb(sizes.pop('text_encoder'))} of {_gb(memory.available)}"
    if (needed := sum(sizes.values())) > memory.total:
        raise UnsupportedError(
            f"The weights of {family.checkpoint.name} need {_gb(needed)} in {speedups.quantize or _name(dtype)}, and "
            f"{device.name} has {_gb(memory.total)}. Quantize them to int8 or int4, or use a smaller model."
        )
    return Execution(device, dtype, vae_dtype, speedups, stream, reasons)


def plan_request(family: Family, execution: Execution, given: Given) -> Plan:
    checkpoint, profile = family.checkpoint, family.checkpoint.profile or {}
    defaults = family.defaults()
    for name in given.values:
        if name in Request.model_fields and name not in defaults.keys() | _EVERY_MODEL_TAKES:
            takes = ", ".join(name for name in Request.model_fields if name in defaults.keys() | _EVERY_MODEL_TAKES)
            raise SettingsError(
                f"{checkpoint.name} ({checkpoint.pipeline_class}) does not take {name} ({given.sources[name]}). "
                f"Remove it. This model takes: {takes}."
            )
    seed = Given.of({"seed": secrets.randbelow(2**31)}, "random")
    filled = seed | Given.of(defaults | profile.get("defaults", {}), "model default") | given
    request = filled.parse(Request)

    warnings = [*family.check(request), *execution.speedups.attention.cautions(), *_number_cautions(execution)]
    prompts = f"{request.prompt or ''} {request.negative_prompt or ''}"
    if profile.get("vocabulary") and (message := outside_vocabulary(prompts, profile["vocabulary"])):
        warnings.append(message)
    shape = family.attention_shape(request)
    kernel = _plan_attention(execution, shape, request)
    if kernel and kernel.variant == "avx2" and execution.speedups.attention.precision == "int8":
        warnings.append("Without VNNI, int8 attention is no faster than exact. Leave attention_precision out.")
    model = {
        "name": checkpoint.name,
        "revision": checkpoint.revision,
        "pipeline": checkpoint.pipeline_class,
        "family": family.name,
    }
    settings = given.parse(EngineSettings)
    return Plan(model, settings, request, filled.sources, execution, shape, kernel, tuple(warnings))


def _plan_attention(execution: Execution, shape: AttentionShape | None, request: Request) -> KernelChoice | None:
    setup, place = execution.speedups.attention, (execution.device.torch_device, execution.dtype)
    if shape is None:
        setup.require_dense("this model")
        # The shapes show only when it runs, but a kernel that cannot take the commonest one is refused now.
        select_kernel(setup.problem(*place, tokens=4096, heads=8, head_dim=64), setup.kernel)
        return None
    if setup.method is not None:
        setup.method.check(request.num_inference_steps or 0, shape.layers, shape.heads)
    return select_kernel(setup.problem(*place, shape.tokens, shape.heads, shape.head_dim), setup.kernel)


def _number_cautions(execution: Execution) -> list[str]:
    supports = execution.device.supports
    emulated = {torch.bfloat16: not supports.bf16, torch.float16: not supports.fp16}
    linears = plan_linears(execution.device, execution.dtype, execution.speedups.quantize)
    return [*linears.cautions] + [
        f"{execution.device.name} has no {_name(dtype)} arithmetic, so this may be very slow. Leave {name} out."
        for name, dtype in (("dtype", execution.dtype), ("vae_dtype", execution.vae_dtype))
        if emulated.get(dtype)
    ]


def plain(value: Any) -> Any:
    """`value` fit for JSON. An object, such as a picture among the pipeline's options, leaves its type's name."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else f"<{type(value).__name__}>"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
