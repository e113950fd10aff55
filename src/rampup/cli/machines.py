"""`run` and `doctor`."""

from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Exit, Option, Typer

from rampup.cli import options, output
from rampup.wording import amount, memory

app = Typer()


@app.command(
    epilog="Example: `rampup run --devices 4 -- python train.py`", context_settings={"allow_interspersed_args": False}
)
def run(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="The script's command line.", show_default=False)
    ],
    devices: Annotated[int | None, Option(help="Ranks to start. Under another launcher, leave it out.")] = None,
) -> None:
    """Start your own script as ranks, with the variables that PyTorch, JAX, TensorFlow and Horovod expect."""
    from rampup.api.run import run as run_ranks

    status, message = run_ranks(command, devices)
    if status:
        output.error(message)
    raise Exit(min(status, 1))


@app.command(epilog="Example: `srun rampup doctor`")
def doctor(
    devices: Annotated[int | None, Option(help="Ranks on each node. The default is all GPUs.", min=1)] = None,
    nodes: Annotated[int | None, Option(help="Nodes to test. The default is all of the Slurm job's.", min=1)] = None,
    as_json: options.Json = False,
) -> None:
    """Show the devices, versions and launch settings, and time a real all-reduce."""
    from rampup.api.doctor import doctor as examine

    found = examine(devices, nodes)
    output.show(found, _show_examination, as_json)
    raise Exit(bool(found["problems"]))


def _show_examination(console: Console, found: dict[str, Any]) -> None:
    machine, launch, measured = found["machine"], found["launch"], found["all_reduce"]
    console.print(f"Versions: {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}.")
    console.print(
        f"Host: {machine['cpu']}, {machine['cores']} core(s), "
        f"{memory(machine['memory_bytes'])}, {machine['gpus']} GPU(s)."
    )
    if driver := found["nvidia"]["driver_cuda"]:
        console.print(" ".join([f"NVIDIA's driver supports CUDA up to {driver}.", *found["nvidia"]["refusals"]]))
    if not machine["gpus"]:
        console.print("Torch sees no GPU here, so runs use the CPU.")
    console.print(f"Native precisions: {', '.join(machine['precisions'])}.")
    console.print(
        f"Launcher: {launch['launcher'] or 'rampup'}. On the PATH: {', '.join(launch['programs']) or 'no other'}."
    )
    for name, value in launch["variables"].items():
        console.print(f"  {name}={value}")
    table = output.table("rank", "host", "device", "name", "memory", "cores", justify="left")
    for rank, seen in enumerate(found["ranks"]):
        place = (str(rank), seen["host"], seen["device"], seen["name"])
        table.add_row(*place, memory(seen["memory_bytes"]), str(seen["cores"]))
    console.print(table)
    if measured:
        console.print(
            f"All-reduce over {measured['backend']}: {measured['latency_seconds'] * 1e6:,.0f} µs for one number, and "
            f"{amount(measured['bus_bytes_per_second'])}B/s of bus bandwidth for {memory(measured['bytes'])}."
        )
    for problem in found["problems"]:
        console.print(f"Problem: {problem}", style="red")
