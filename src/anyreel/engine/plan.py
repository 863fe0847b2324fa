"""Decides how a request will run from configs and hardware alone, and refuses whatever can be refused."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

import torch

from anyreel.attention import registry
from anyreel.checkpoints.loading import component_class
from anyreel.config import RawSettings
from anyreel.engine.hardware import Hardware
from anyreel.engine.identity import Identity, identify
from anyreel.engine.inputs import defaults_for_clips, open_inputs, read_clips
from anyreel.engine.memory.footprint import Footprint
from anyreel.engine.memory.planner import MemoryPlan, plan_memory, room_for_blocks
from anyreel.engine.memory.slowdowns import slower_attention, slower_linears
from anyreel.engine.memory.speed import find_speed, may_measure
from anyreel.engine.remake import check_origin, keep_shape
from anyreel.errors import SettingsError, UnsupportedError, dtype_name
from anyreel.kernels import AttentionProblem, KernelChoice, expected_kernel, select_kernel
from anyreel.models.base import Model
from anyreel.models.samplers import SAMPLERS
from anyreel.optimize.lora import resolve_adapters
from anyreel.optimize.options import COMMONEST_SIZES, SpeedOptions
from anyreel.optimize.stored import approximations_of
from anyreel.parallel import LayoutPlan, Topology, Workload, plan_layout
from anyreel.platforms import Device, fallback_reason
from anyreel.runtime.denoiser import check_denoiser
from anyreel.runtime.known import Known
from anyreel.runtime.spec import EngineConfig, RunSpec, is_denoiser, plan_engine
from anyreel.settings import INPUTS, EngineSettings, Request
from anyreel.vae.taehv import TinyWeights

_EVERY_MODEL_TAKES = {"seed": None, "num_outputs": None, "lora": None, "pipeline_options": None}


class PlannedDevice(NamedTuple):
    label: str  # such as cuda:0
    platform: str
    name: str


class AttentionShape(NamedTuple):
    tokens: int
    heads: int
    head_dim: int
    layers: int


@dataclass(frozen=True)
class Plan:
    """What one request will do, as plain data."""

    model: Mapping[str, Any]
    settings: EngineSettings
    sources: Mapping[str, str]
    device: PlannedDevice
    reasons: Mapping[str, str]  # for each choice that was left to us
    config: EngineConfig
    spec: RunSpec
    attention: Mapping[str, Any]  # the tokens and the kernel, where the token layout is known
    self_attention: AttentionProblem  # or, where it is not, the commonest
    parallel: LayoutPlan
    memory: MemoryPlan
    stored_forms: Mapping[str, Any]  # of each component that comes from a quantized file
    input_names: Mapping[str, Any]  # the path of each input, or the name of its type
    identity: Identity
    warnings: tuple[str, ...]
    takes_fps: bool  # whether the model is told the frame rate, which otherwise only the file has
    segments: Sequence[Mapping[str, Any]] = ()  # of a film, which runs a plan of its own for each
    frames: int | None = None  # all of a film's, with those of a clip that it continues

    @property
    def request(self) -> Request:
        return self.spec.request

    def to_dict(self) -> dict[str, Any]:
        """For JSON: the part of a report that is known beforehand."""
        config, placement = self.config, self.spec.placement
        values = dict(self.settings) | dict(self.request) | dict.fromkeys(INPUTS) | dict(self.input_names)
        exact_decoding = config.tiny_decoder is None and placement.decoding.exact
        approximations = config.speed.approximations() + approximations_of(self.stored_forms)
        return {
            "model": dict(self.model),
            "settings": {
                name: {"value": plain(value), "source": self.sources.get(name, "default")}
                for name, value in values.items()
                if value is not None
            },
            "execution": {
                "device": self.device.label,
                "dtype": dtype_name(config.dtype),
                "vae_dtype": dtype_name(config.vae_dtype),
                "approximations": approximations + ([] if exact_decoding else ["decoder"]),
                "reasons": dict(self.reasons),
                **({"quantized_files": dict(self.stored_forms)} if self.stored_forms else {}),
            },
            "attention": config.speed.attention.describe() | dict(self.attention),
            "lora": self.spec.adapters.describe(),
            "identity": dict(self.identity),
            "parallel": self.parallel.describe(),
            "memory": self.memory.describe(placement),
            "warnings": list(self.warnings),
            **({"segments": list(self.segments), "frames": self.frames} if self.segments else {}),
        }


class Planner:
    """For one model and its engine settings, which are resolved once. `one_request` says that no second will follow."""

    def __init__(
        self, model: Model, settings: EngineSettings, given: RawSettings, device: Device, one_request: bool = False
    ) -> None:
        self.model, self.device, self._one_request = model, device, one_request
        method = _with_trained_attention(model, settings, given).values.get("attention", settings.attention)
        self.given = _with_trained_attention(model, settings, given.for_model(model, registry.resolve(method).method))
        self.settings = settings if self.given is given else self.given.parse(EngineSettings)
        self._reasons = {"device": reason} if settings.device == "auto" and (reason := fallback_reason()) else {}
        self.config = self._plan_engine()

    def describe(self) -> dict[str, Any]:
        """What the model takes and makes, for a form or a client."""
        model, asked = self.model, self.given.parse(Request)
        own = {name: getattr(asked, name) for name in asked.model_fields_set}
        bare = Request(**{name: own[name] for name in own.keys() - {*INPUTS, "strength"}})
        task = model.for_request(bare)  # A LoRA or an option may change its defaults and sizes.
        restyles = model.holds_latents or "strength" in model.for_request(Request.model_construct(strength=1)).names
        restyling = {"strength": None} if restyles else {}
        defaults = restyling | self._defaults(task, bare) | own
        inputs = {name: "required" if name in model.needs() else "optional" for name in model.inputs_taken()}
        return {
            "name": model.checkpoint.name,
            "description": self._profile.get("description") or None,
            "kind": "video" if defaults.keys() & {"num_frames", "fps"} else "image",
            "image": inputs.get("image", "none"),
            "inputs": inputs,
            "previews": model.has_previews,
            "defaults": plain(defaults),
            "sizes": {name: asdict(rule) for name, rule in task.size_rules().items() if name in defaults},
            "input_kinds": {name: list(model.kinds(name)) for name in inputs},
            "samplers": [*SAMPLERS, *task.own_samplers] if "sampler" in defaults else [],
        }

    def gather(self, arguments: Mapping[str, Any]) -> RawSettings:
        given = RawSettings.of(arguments, "argument")
        if fixed := [name for name in given.values if name in EngineSettings.model_fields]:
            raise SettingsError(f"{fixed[0]} cannot change from one request to the next. Pass it to the Generator.")
        given = self.given | given
        return keep_shape(self._task(given.parse(Request)), given)

    def open_request(self, given: RawSettings) -> tuple[Request, RawSettings]:
        """With every default filled in. Of its clips, only the sizes and lengths are read."""
        asked = given.parse(Request)
        model, passed_on = self._task(asked), self.model.for_pipeline(asked).inputs
        self._check_taken(model, given, [name for name in passed_on if name not in model.names])
        asked = open_inputs(model, asked)
        defaults = self._defaults(model, asked)
        defaults |= defaults_for_clips(model, asked, given.values.get("extend"), defaults)
        named = [name for name in given.values if name in Request.model_fields and name not in (*INPUTS, "shots")]
        refused = [name for name in named if name not in defaults and getattr(asked, name) is not False]
        self._check_taken(model, given, refused)
        filled = random_seed() | RawSettings.of(defaults, "model default") | given
        return filled.parse(Request).model_copy(update=asked.inputs), filled

    def with_clips_read(self, request: Request) -> Request:
        return read_clips(self._task(request), request)

    def _task(self, asked: Request) -> Model:
        return self.model.for_request(self.model.for_pipeline(asked))

    def _check_taken(self, model: Model, given: RawSettings, refused: Sequence[str]) -> None:
        if not refused:
            return
        name, checkpoint = refused[0], model.checkpoint
        taken = {*self._defaults(model, Request.model_construct()), *self.model.inputs_taken()} - {name}
        takes = ", ".join(name for name in Request.model_fields if name in taken)
        fix = "Remove it, or use a model that starts from an image" if name == "image" else "Remove it"
        others = [other for other in INPUTS if other in given.values and other != name]
        together = f" together with {' and '.join(others)}" if others and name in self.model.inputs_taken() else ""
        raise SettingsError(
            f"{checkpoint.name} ({checkpoint.pipeline_class}) does not take {name} ({given.sources[name]}){together}. "
            f"{fix}. This model takes: {takes}."
        )

    def plan(
        self,
        request: Request,
        given: RawSettings,
        hardware: Hardware,
        *,
        previews: bool = False,
        progress_seconds: float = 0,
        will_run: bool = True,
        known: Known | None = None,
        is_followed: bool = False,
    ) -> Plan:
        """Takes what `read_film` gives for one run, or a segment. `is_followed`: the weights will be needed again."""
        model, config, device = self.model.for_request(request), self.config, self.device
        warnings, shape, trained = model.check(request), _attention_shape(model, request), model.trained_attention()
        checkpoint = model.checkpoint
        adapters = resolve_adapters(request.lora, checkpoint, model.denoisers, self.settings.cache_dir)
        spec = RunSpec(request, adapters, previews=previews, unused=frozenset(model.unused(request)), known=known)
        identity = identify(checkpoint, config, spec)
        warnings += check_origin(given, request, identity)
        parallel = self._choose_layout(spec, shape, hardware)
        spec = replace(spec, layout=parallel.layout, progress_seconds=progress_seconds)
        problem = self._self_attention(shape, lse=parallel.layout.ring > 1)
        # Checking and timing kernels is left to the run, unless the plan is to measure whatever the job's size.
        measure = may_measure(device, hardware, operations=0)
        kernel = self._choose_kernel(shape, problem, request, measure)
        footprint = self._footprint(spec, self._one_request and not is_followed)
        memory = plan_memory(footprint, self.settings, hardware, will_run)
        memory = memory.timed(find_speed(config, device, hardware, memory.operations))
        warnings += [
            *adapters.warnings,
            *parallel.warnings,
            *filter(None, [device.platform.collectives().caution if parallel.layout.size > 1 else None]),
            *(config.tiny_decoder.warnings if config.tiny_decoder else ()),
            *given.cautions(checkpoint.name, checkpoint.revision, device.name),
            *config.speed.attention.cautions(trained and trained[0]),
            *self._number_warnings(),
            *slower_linears(model, config, device, measure=measure),
            # A method's sample has all the tokens, which can take longer than a plan should.
            *slower_attention(model, config, device, request, measure=measure and not config.speed.attention.method),
            *_outside_vocabulary(request, self._profile.get("vocabulary")),
            *memory.warnings,
        ]
        about = {"name": checkpoint.name, "revision": checkpoint.revision, "pipeline": checkpoint.pipeline_class}
        return Plan(
            model=about | {"family": model.name} | ({"files": files} if (files := checkpoint.origins) else {}),
            settings=self.settings,
            sources=given.sources,
            device=PlannedDevice(str(device), device.platform.name, device.name),
            reasons=self._reasons,
            config=config,
            spec=replace(spec, placement=memory.placements[0]),
            attention={"tokens": shape.tokens, "planned": asdict(kernel)} if shape and kernel else {},
            self_attention=problem,
            parallel=parallel,
            memory=memory,
            stored_forms=config.stored_forms(spec.components(model)),
            input_names=names_of(request, given),
            identity=identity,
            warnings=tuple(warnings),
            takes_fps="fps" in model.names,
        )

    def check_run(self, request: Request, *, resume: bool, previews: bool) -> None:
        """What a run needs and a plan does not: its inputs, and a model that can do what the caller asks."""
        model, name, options = self.model.for_request(request), self.model.checkpoint.name, request.pipeline_options
        if "prompt" in model.names and "prompt_embeds" not in options and request.prompt is None:
            raise SettingsError(f'{name} needs a prompt. Give one, or "" for none.')
        model.check_needs(request)
        if previews and not model.has_previews:
            raise UnsupportedError(f"anyreel does not know how the latents of {name} unpack. Leave previews out.")
        if resume and "scheduler" not in model.configs:
            raise UnsupportedError(f"{name} has no scheduler, at whose steps a run is saved. Leave resume out.")

    @property
    def _profile(self) -> dict[str, Any]:
        return self.model.checkpoint.profile or {}

    def _defaults(self, model: Model, asked: Request) -> dict[str, Any]:
        """Every request setting that the model takes, with its default or None."""
        from_profile: dict[str, Any] = self._profile.get("defaults", {})
        of_videos = {"seconds": None, "loop": False} if model.makes_video else {}
        return model.defaults(asked) | of_videos | _EVERY_MODEL_TAKES | from_profile | model.implied(asked)

    def _plan_engine(self) -> EngineConfig:
        model, settings, device, components = self.model, self.settings, self.device, self.model.checkpoint.components
        speed = SpeedOptions.from_settings(settings)
        device.check(model.name, speed.quantize)
        for name, component in components.items() if speed.step_cache else ():
            if is_denoiser(name) and component.has_weights:
                check_denoiser(component_class(component), speed)
        if settings.dtype != "auto":
            dtype = getattr(torch, settings.dtype)
        elif not any(component.is_autoencoder for component in components.values()):
            dtype = torch.float32
            self._reasons["dtype"] = "this pipeline samples pixels in the model's own dtype, so rounding would add up"
        else:
            dtype, self._reasons["dtype"] = device.fastest_dtype()
        if settings.vae_dtype != "auto":
            vae_dtype = getattr(torch, settings.vae_dtype)
        else:
            vae_dtype = torch.float32 if dtype == torch.float32 else device.defaults().vae_dtype
        if settings.decoder in ("auto", "full"):
            return plan_engine(model, device, dtype, vae_dtype, speed)
        if model.vae is None:
            raise UnsupportedError(
                f"{model.checkpoint.name} has no VAE for {settings.decoder} to replace. Leave decoder out."
            )
        file = str(model.checkpoint.model_dirs.locate(settings.decoder, "decoder"))
        tiny = TinyWeights.find(file, components[model.vae], settings.cache_dir)
        return plan_engine(model, device, dtype, vae_dtype, speed, tiny)

    def _footprint(self, spec: RunSpec, one_request: bool) -> Footprint:
        return Footprint(self.model.for_request(spec.request), self.config, spec, self.device, one_request)

    def _self_attention(self, shape: AttentionShape | None, *, lse: bool) -> AttentionProblem:
        sizes = shape[:3] if shape else COMMONEST_SIZES
        return self.config.speed.attention.problem(self.device.torch_device, self.config.dtype, *sizes, lse=lse)

    def _choose_kernel(
        self, shape: AttentionShape | None, problem: AttentionProblem, request: Request, measure: bool
    ) -> KernelChoice | None:
        options = self.config.speed.attention
        if shape is None:
            options.require_dense("this model")
            # The shapes show only when it runs, but a kernel that cannot take the commonest one is refused now.
            expected_kernel(problem, options.kernel)
            return None
        if options.method is not None:
            options.method.check(request.num_inference_steps or 0, shape.layers, shape.heads)
        return (select_kernel if measure else expected_kernel)(problem, options.kernel)

    def _choose_layout(self, spec: RunSpec, shape: AttentionShape | None, hardware: Hardware) -> LayoutPlan:
        on_cpu, options = self.device.torch_device.type == "cpu", self.config.speed.attention
        topology = Topology(hardware.hosts, "cpu" if on_cpu else "nvlink" if hardware.fully_linked else "pcie")
        if hardware.size == 1 or shape is None or self.model.split is None:
            return plan_layout(None, topology, self.settings.parallel)
        work = Workload(
            **shape._asdict(),
            branches=self.model.for_request(spec.request).parallel_branches(spec.request),
            method=options.method.name if options.method else None,
            value_bytes=self.config.dtype.itemsize,
            weight_bytes=0,
        )
        no_ring = None
        try:
            expected_kernel(self._self_attention(shape, lse=True), options.kernel)
        except UnsupportedError:
            no_ring = f"attention_kernel {options.kernel} gives no log-sum-exp here, by which a ring joins its parts"
        # The room left for weights depends on how the tokens are split, so the layout is chosen twice.
        spec = replace(spec, layout=plan_layout(work, topology, self.settings.parallel, ring_obstacle=no_ring).layout)
        weight_bytes, room = room_for_blocks(self._footprint(spec, self._one_request), self.settings, hardware)
        work = replace(work, weight_bytes=weight_bytes)
        return plan_layout(work, topology, self.settings.parallel, room=room, ring_obstacle=no_ring)

    def _number_warnings(self) -> list[str]:
        config, device = self.config, self.device
        emulated = {torch.bfloat16: not device.supports.bf16, torch.float16: not device.supports.fp16}
        return [*config.linears.cautions] + [
            f"{device.name} has no {dtype_name(dtype)} arithmetic, so this may be very slow. Leave {name} out."
            for name, dtype in (("dtype", config.dtype), ("vae_dtype", config.vae_dtype))
            if emulated.get(dtype)
        ]


def _attention_shape(model: Model, request: Request) -> AttentionShape | None:
    if (tokens := model.planned_tokens(request)) is None:
        return None
    return AttentionShape(tokens.total, *model.attention_heads(), model.layer_count)


def random_seed() -> RawSettings:
    return RawSettings.of({"seed": secrets.randbelow(2**31)}, "random")


def names_of(request: Request, given: RawSettings) -> dict[str, Any]:
    """Of its inputs. A segment has some that the user did not give."""
    return {name: _named(given.values.get(name, value)) for name, value in request.inputs.items()}


def _named(source: Any) -> Any:
    if isinstance(source, list):
        return [_named(each) for each in source]
    return str(source) if isinstance(source, str | PathLike) else f"<{type(source).__name__}>"


def _with_trained_attention(model: Model, settings: EngineSettings, given: RawSettings) -> RawSettings:
    """The method that the weights were trained with, and its options, as defaults under what the user gave."""
    if (trained := model.trained_attention()) is None:
        return given
    method, options = trained
    if "attention" in given.values and registry.resolve(settings.attention).method != method:
        return given
    spelled = given.values.get("attention", method)
    return RawSettings.of({"attention": spelled, "attention_options": options}, "model default") | given


def _outside_vocabulary(request: Request, vocabulary: Mapping[str, Sequence[str]] | None) -> list[str]:
    """For a model that knows only a few words: a warning if the prompts use others."""
    used = re.findall(r"\w+", f"{request.prompt or ''} {request.negative_prompt or ''}".lower())
    known = {word for words in (vocabulary or {}).values() for word in words}
    if not vocabulary or not (unknown := [word for word in dict.fromkeys(used) if word not in known]):
        return []
    listing = "; ".join(f"{group}: {', '.join(words)}" for group, words in vocabulary.items())
    return [f"This model does not know {', '.join(map(repr, unknown[:8]))}. Its whole vocabulary is {listing}."]


def plain(value: Any) -> Any:
    """`value` fit for JSON. An object, such as a picture among the pipeline's options, leaves its type's name."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, PathLike):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else f"<{type(value).__name__}>"
