"""Describes a request to the planner of parallel layouts."""

from anyreel.engine.hardware import Hardware
from anyreel.errors import UnsupportedError
from anyreel.families.base import AttentionShape, Execution, Family
from anyreel.kernels import select_kernel
from anyreel.parallel import LayoutPlan, Topology, Workload, plan_layout
from anyreel.settings import EngineSettings, Request


def choose_layout(
    family: Family,
    execution: Execution,
    settings: EngineSettings,
    request: Request,
    hardware: Hardware,
    *,
    weight_bytes: int = 0,
    room: int | None = None,
) -> LayoutPlan:
    """`weight_bytes` are those of the denoiser's blocks, and `room` is what the fullest rank has for them."""
    shape, work, obstacle = family.attention_shape(request), None, None
    method = execution.speedups.attention.method
    if shape is not None and family.splits_tokens:
        work = Workload(
            tokens=shape.tokens,
            heads=shape.heads,
            head_dim=shape.head_dim,
            layers=shape.layers,
            branches=family.branches(request),
            method=method.name if method else None,
            value_bytes=execution.dtype.itemsize,
            weight_bytes=weight_bytes,
        )
        obstacle = _ring_obstacle(execution, shape) if hardware.size > 1 else None
    on_cpu = execution.device.torch_device.type == "cpu"
    topology = Topology(hardware.hosts, "cpu" if on_cpu else "nvlink" if hardware.fully_linked else "pcie")
    return plan_layout(work, topology, settings.parallel, room=room, ring_obstacle=obstacle)


def _ring_obstacle(execution: Execution, shape: AttentionShape) -> str | None:
    setup, place = execution.speedups.attention, (execution.device.torch_device, execution.dtype)
    try:
        select_kernel(setup.problem(*place, shape.tokens, shape.heads, shape.head_dim, lse=True), setup.kernel)
    except UnsupportedError:
        return f"attention_kernel {setup.kernel} gives no log-sum-exp here, by which a ring joins its parts"
    return None
