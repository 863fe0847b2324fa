"""A Ray cluster as a site. Each replica is a placement group, and each rank an actor that runs a `Worker`."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from anyreel.errors import UnsupportedError, WorkerError
from anyreel.platforms import Device, all_platforms
from anyreel.settings import EngineSettings
from anyreel.workers.crew import worker_timeout
from anyreel.workers.link import Channel
from anyreel.workers.ray_actor import Actor
from anyreel.workers.ray_connection import connected, is_own_instance
from anyreel.workers.site import Seat, thread_variables

logger = logging.getLogger(__name__)

# An autoscaler needs minutes to add a machine.
_TIMEOUTS_FOR_ROOM = 10
_SECONDS_BEFORE_WARNING = 5


class RaySite:
    def __init__(self, settings: EngineSettings, device: Device) -> None:
        self._settings, self._platform = settings, device.platform
        if self._platform.ray_resource is None:
            raise UnsupportedError(f"Ray cannot schedule {self._platform.title} devices. Use executor 'processes'.")
        self._resource = self._platform.ray_resource
        self._lock = threading.Lock()
        self._connection: ExitStack | None = None

    def launch(self, replica: int, names: Sequence[str], check: Callable[[], object]) -> list[tuple[Channel, Seat]]:
        self._connect()
        with ExitStack() as undo:
            threads = self._threads()
            bundle = {"CPU": threads} if self._resource == "CPU" else {"CPU": 1, self._resource: 1}
            group = ray.util.placement_group([bundle] * len(names), strategy="PACK")
            undo.callback(ray.util.remove_placement_group, group)
            _await_room(group, bundle, len(names), check)
            addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            spread = len(set(nodes.values())) > 1
            started: list[tuple[Channel, Seat]] = []
            # Neighbouring ranks exchange the most, so those of one machine go together.
            for name, index in zip(names, sorted(nodes, key=lambda index: (nodes[index], index)), strict=True):
                node = addresses[nodes[index]]
                channel = _ActorChannel(name, group, index, bundle, threads)
                started.append((channel, Seat(self._platform.name, threads, node, spread)))
            undo.pop_all()
        return started

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _connect(self) -> None:
        with self._lock, ExitStack() as connection:
            if self._connection is None:
                connection.enter_context(connected(self._settings.ray_address))
                self._check_cluster()
                self._connection = connection.pop_all()

    def _check_cluster(self) -> None:
        offered = ray.cluster_resources()
        accelerators = {platform.ray_resource for platform in all_platforms()} - {"CPU", None}
        if self._settings.device == "auto" and self._resource == "CPU" and accelerators & offered.keys():
            raise UnsupportedError(
                "The Ray cluster has accelerators, but this machine has none, and plans are made for its own kind of "
                "device. Run this on one of the cluster's machines that has one, or set device 'cpu'."
            )
        count, present = self._settings.workers * self._settings.replicas, offered.get(self._resource, 0)
        if is_own_instance() and present < count:  # A cluster may grow; this cannot.
            raise UnsupportedError(
                f"{count} workers need a {self._resource} each, and Ray finds {present:g} on this machine. "
                "Lower workers or replicas, or name a cluster with ray_address."
            )

    def _threads(self) -> int:
        """An accelerator's share of its machine. On CPUs, the most for which all ranks still find room."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and self._resource in node["Resources"]]
        cores = [int(node.get("CPU", 0)) for node in nodes]
        if self._resource != "CPU":
            return max(1, min((int(node.get("CPU", 0) // node[self._resource]) for node in nodes), default=1))
        count = self._settings.workers * self._settings.replicas
        fitting = (each for each in range(1, max(cores, default=0) + 1) if sum(n // each for n in cores) >= count)
        return max(fitting, default=1)


def _await_room(group: Any, bundle: dict[str, int], count: int, check: Callable[[], object]) -> None:
    started, warned = time.monotonic(), False
    limit = _TIMEOUTS_FOR_ROOM * worker_timeout()
    while not group.wait(1):
        check()
        waited = time.monotonic() - started
        free = ray.available_resources()
        need = " and ".join(f"{count * amount} {name} ({free.get(name, 0):g} free)" for name, amount in bundle.items())
        if waited > limit:
            raise WorkerError(
                f"The Ray cluster found no room for {need} in {waited:.0f} s. "
                "Add machines, end other jobs, or lower workers or replicas."
            )
        if waited > _SECONDS_BEFORE_WARNING and not warned:
            warned = True
            logger.warning("Waiting for room on the Ray cluster: %s.", need)


class _ActorChannel:
    def __init__(self, name: str, group: Any, index: int, bundle: dict[str, int], threads: int) -> None:
        self.name, self._group = name, group
        others = {resource: amount for resource, amount in bundle.items() if resource not in ("CPU", "GPU")}
        self._actor: Any = (
            ray.remote(Actor)
            .options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                resources=others,
                max_concurrency=2,  # One call to each end of the channel.
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index),
            )
            .remote(name, thread_variables(threads))
        )
        self._killed = threading.Event()
        atexit.register(self.kill)  # Before Ray's own handler disconnects.

    def send(self, data: bytes) -> None:
        try:
            self._call(self._actor.put, data)
        except EOFError as error:
            raise OSError(error) from error

    def receive(self) -> bytes:
        data: bytes = self._call(self._actor.take)
        return data

    def is_held(self) -> bool:
        return False

    def kill(self) -> None:
        self._killed.set()
        if ray.is_initialized():
            with suppress(RayError):
                ray.kill(self._actor)
                ray.util.remove_placement_group(self._group)

    def close(self) -> None:
        atexit.unregister(self.kill)

    def _call(self, method: Any, *arguments: object) -> Any:
        pending = None
        # After `ray.shutdown`, any call would start a new instance.
        while not self._killed.is_set() and ray.is_initialized():
            try:
                pending = pending or method.remote(*arguments)
                return ray.get(pending, timeout=0.5)  # A stopped actor does not answer even when it is killed.
            except TimeoutError:
                continue
            except Exception as error:
                raise EOFError(f"was lost: {' '.join(str(error).split()).rstrip('.')}") from error
        raise EOFError("was disconnected")
