"""One JAX device for each rank."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import jax
import jax.extend.backend

from rampup.distributed.collectives import Ranks
from rampup.distributed.rendezvous import LOOPBACK, free_ports, reachable
from rampup.engine import hardware
from rampup.errors import InputError
from rampup.runs.results import Machine
from rampup.world import World


@contextmanager
def joined(world: World, ranks: Ranks) -> Iterator[None]:
    if world.size == 1:
        yield
        return
    if jax.distributed.is_initialized():
        raise InputError("rampup sets up jax.distributed itself. Leave the call of its initialize out.")
    hosts, ports = zip(*ranks.gather((socket.gethostname(), free_ports(1)[0])), strict=True)
    address = f"{LOOPBACK if len(set(hosts)) == 1 else reachable(hosts[0])}:{ports[0]}"
    one_visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",").count(",") == 0  # Slurm may show each task only its own.
    jax.extend.backend.clear_backends()  # The workload's file may have computed something, alone.
    jax.config.update("jax_enable_preemption_service", False)  # It would take TERM away from the loop.
    jax.distributed.initialize(
        address,
        world.size,
        world.rank,
        local_device_ids=[0 if one_visible else world.local_rank],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if address.startswith(LOOPBACK) else None,
    )
    yield
    jax.distributed.shutdown()


def peak_memory_bytes() -> int:
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return int(on_device or hardware.peak_memory_bytes(hardware.CPU))


def describe_machine() -> Machine:
    machine, device = hardware.describe_machine(), jax.local_devices()[0]
    versions = machine.versions | {name: version(name) for name in ("jax", "optax")}
    if device.platform == "cpu":
        found = {"device": machine.cpu, "gpus": 0, "precisions": hardware.native_precisions(hardware.CPU)}
    else:
        precisions = hardware.gpu_precisions(int(float(getattr(device, "compute_capability", 8))))
        found = {"device": device.device_kind, "gpus": jax.local_device_count(), "precisions": precisions}
    return machine.model_copy(update={**found, "versions": versions})
