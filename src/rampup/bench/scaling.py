"""Runs that differ only in their devices, as curves with their efficiency and a projection."""

from collections.abc import Sequence

from rampup.bench.results import THROUGHPUT, Curve, Point, Row

_LAYOUT = ("devices", "nodes", "strategy")
_FURTHER = (2, 4, 8)  # multiples of the most devices measured, for which the speed is projected


def scaling_curves(rows: Sequence[Row]) -> list[Curve]:
    """Makes a curve for each strategy of each study. Systems of the same hardware count as one."""
    studies: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        if THROUGHPUT in row.metrics:
            rest = " ".join(f"{name}={row.params[name]}" for name in row.varied if name not in _LAYOUT)
            hardware = row.machine.device if row.machine else ""
            studies.setdefault((row.benchmark, hardware, f"{row.capability} {rest}".strip()), []).append(row)
    curves = []
    for (benchmark, hardware, label), study in studies.items():
        several_kinds = len({key[1] for key in studies if key[0] == benchmark}) > 1
        name = f"{hardware} {label}" if several_kinds else label
        for strategy, own in _by_strategy(study).items():
            full_name = f"{name} {strategy}" if "strategy" in study[0].params else name
            points = _points(own, projected=strategy == "ddp")
            curves.append(Curve(benchmark=benchmark, label=full_name, scaling=study[0].scaling, points=points))
    return curves


def _by_strategy(study: list[Row]) -> dict[str, list[Row]]:
    """Orders each strategy's rows by devices, if it has two or more. All start from the same run on one device."""
    alone = sorted((row for row in study if row.devices == 1), key=lambda row: _strategy(row) != "ddp")
    start = {1: alone[0]} if alone else {}
    found: dict[str, dict[int, Row]] = {}
    for row in study:
        if row.devices > 1:
            found.setdefault(_strategy(row), start.copy())[row.devices] = row
    return {strategy: [own[count] for count in sorted(own)] for strategy, own in found.items() if len(own) > 1}


def _strategy(row: Row) -> str:
    return str(row.params.get("strategy", "ddp")).lower()


def _points(rows: list[Row], projected: bool) -> list[Point]:
    base, last = rows[0], rows[-1]
    per_device = base.metrics[THROUGHPUT].median / base.devices
    points = [
        Point(
            devices=row.devices,
            samples_per_second=row.metrics[THROUGHPUT].median,
            efficiency=row.metrics[THROUGHPUT].median / row.devices / per_device,
            projected=_projection(base, last, row.devices) if projected and row is not base else None,
        )
        for row in rows
    ]
    further = [Point(devices=last.devices * n, projected=_projection(base, last, last.devices * n)) for n in _FURTHER]
    return points + [point for point in further if projected and point.projected]


def _projection(base: Row, last: Row, devices: int) -> float | None:
    """One device's time for its rows, plus the measured all-reduce as a ring scales it: by (n - 1) / n.

    It leaves out the overlap of the two, slower links between nodes, and what small shares lose in efficiency.
    """
    all_reduce, batch = last.median("all_reduce_seconds"), base.median("batch_size")
    if base.devices > 1 or not all_reduce or not batch:
        return None
    rows = batch * (devices if base.scaling == "weak" else 1)
    computing = rows / devices / base.metrics[THROUGHPUT].median
    return rows / (computing + all_reduce * (1 - 1 / devices) / (1 - 1 / last.devices))
