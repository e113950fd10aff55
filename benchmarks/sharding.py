"""Peak memory of each rank under DDP and FSDP, for a synthetic MLP of 100 M parameters with Adam.

Then that of one rank, and of each of two with the tables sharded, for `dlrm` with its 2.2 GB of tables.
"""

import torch
from measuring import rampup as run
from torch import nn

import rampup


def workload():
    return rampup.Workload(
        model=lambda: nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(24))),
        train={"x": torch.randn(64, 2048)},
        loss=lambda model, batch: model(batch["x"]).square().mean(1),
        recipe=rampup.Recipe(batch_size=16),
    )


if __name__ == "__main__":
    ddp, fsdp = (
        run("train", __file__, "--devices", 2, "--epochs", 0.5, "--set", f"strategy={strategy}")["peak_memory_bytes"]
        / 1e9
        for strategy in ("ddp", "fsdp")
    )
    print(f"On 2 ranks: DDP {ddp:.2f} GB, FSDP {fsdp:.2f} GB, or {fsdp / ddp:.0%}.")
    whole, sharded = (
        run("train", "dlrm", "--set", "max_steps=20", *more)["peak_memory_bytes"] / 1e9
        for more in ([], ["--devices", 2, "--set", "shard_tables=true"])
    )
    print(f"dlrm: one rank {whole:.2f} GB, each of two {sharded:.2f} GB, or {sharded / whole:.0%}.")
