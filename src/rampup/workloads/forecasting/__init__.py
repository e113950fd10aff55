"""Forecasts with the Temporal Fusion Transformer, scored by the quantile risk."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.readers.options import options_of, require_known
from rampup.readers.series.layout import Layout, SeriesOptions
from rampup.readers.series.reading import Series, SeriesTable, read_series
from rampup.readers.series.steps import Step
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Workload
from rampup.workloads.catalogue import Batch, Size, on_data, on_synthetic, synthetic_rows
from rampup.workloads.forecasting.model import QUANTILES, FusionTransformer
from rampup.workloads.forecasting.windows import Encoding, Windows, splits_of

_INPUTS = ("static", "known", "observed", "scale")
_PUBLISHED_WINDOWS, _TINY_WINDOWS = 450_000, 16_384  # in an epoch. The first is the paper's.
_ELECTRICITY_SERIES = 369


def tft(
    data: Path | None = None,
    size: Size = "published",
    history: Count = 168,
    horizon: Count = 24,
    season: Count = 24,
    windows: Count | None = None,
    rows: Count | None = None,
    **reading: Any,
) -> Workload:
    """The Temporal Fusion Transformer, on long or wide tables of time series."""
    require_known(reading, SeriesOptions, workload=tft)
    options, tiny = options_of(SeriesOptions, reading), size == "tiny"
    recipe = (
        Recipe(lr=0.005, batch_size=64, epochs=4, warmup=0.05, decay="cosine")
        if tiny
        else Recipe(batch_size=1024, epochs=25)
    )
    count = synthetic_rows(data, rows, size, recipe := recipe.replace(clip_norm=1))
    table = read_series(data, options) if data else _synthetic(count, history + horizon)
    splits = splits_of(table, horizon, data) if data else [np.zeros(each.observed, np.int64) for each in table.series]
    if not any((own == 0).sum() >= history + horizon for own in splits):
        raise _too_short(data, table, history, horizon)
    encoding = Encoding.of(table, splits)
    cut = Windows(table, encoding, history, horizon, season)
    starts = cut.by_split(splits, windows or (_TINY_WINDOWS if tiny else _PUBLISHED_WINDOWS) if data else count)
    if data and not len(starts["valid"]):
        raise _too_short(data, table, history, horizon)
    sources = {split: cut.add(each) for split, each in starts.items() if len(each)}
    if data:
        sizes = ", ".join(f"{len(each):,} {split}" for split, each in sources.items())
        label = f"{data.name}, {len(table.series):,} series at steps of {table.step}, in windows: {sizes}"
        too_short = sum(each.observed < history + horizon for each in table.series)
        remarks = table.remarks + [f"{too_short:,} series too short for a window"] * bool(too_short)
        members = on_data("; ".join([label, *remarks]), sources, recipe)
    else:
        members = on_synthetic(f"hourly windows of {history} and {horizon} steps", sources["train"], recipe)
    about = {"variables": encoding.names, "categories, from 1": encoding.categories, "scale": encoding.scales}
    return Workload(
        model=partial(FusionTransformer, encoding.variables, *((16, 2, 0) if tiny else (128, 4, 0.1))),
        transform=cut,
        loss=loss,
        metrics=lambda model, batch: quantile_risks(_forecast(model, batch), batch["future"]),
        higher_is_better=False,
        final_metrics=partial(_seasonal_naive, min(season, history)),
        predict=_quantiles,
        open_rows=lambda path: _horizons_to_come(
            read_series(path, options, table.layout) if path else table, table.step, encoding, history, horizon, season
        ),
        export_files=lambda: {"preprocessing.json": json.dumps(about, indent=2)},
        eval_batch_size=1024,
        **members,
    )


def _too_short(data: object, table: SeriesTable, history: int, horizon: int) -> InputError:
    return InputError(
        f"The longest series in {data} has {max(each.observed for each in table.series):,} values, too few to train "
        f"on and to hold out windows of {history} and {horizon} steps. Lower history or horizon."
    )


def _synthetic(windows: int, length: int) -> SeriesTable:
    length += -(-windows // _ELECTRICITY_SERIES)
    times, rng = (
        np.datetime64("2014-01-01", "us") + np.arange(length) * np.timedelta64(1, "h"),
        np.random.default_rng(0),
    )
    series = [
        Series(str(n), times, rng.random(length), [], np.zeros(length, np.int64)) for n in range(_ELECTRICITY_SERIES)
    ]
    layout = Layout("id", ("time",), True, ("target",), (), ())
    return SeriesTable(series, layout, Step(3_600_000_000, "us"), ["synthetic"], np.zeros(1, np.int64), [])


def _horizons_to_come(
    table: SeriesTable, step: Step, encoding: Encoding, history: int, horizon: int, season: int
) -> Batch:
    """One window for each series, whose horizon follows its last value."""
    if table.step != step:
        raise InputError(f"{table.file_names[0]} has steps of {table.step}, and the model knows {step}. Resample it.")
    latest = {each.name: each for each in table.series}  # Of one that was split at its gaps, the last part.
    series = [_with_its_horizon(each, table, history, horizon) for each in latest.values()]
    cut = Windows(table._replace(series=series), encoding, history, horizon, season)
    times = np.stack([each.times[history:] for each in series])
    texts = np.datetime_as_string(times, "s").astype(object) if step.unit else times
    return cut.at(cut.offsets[:-1] + history) | {"series": np.array(list(latest), object), "times": texts}


def _with_its_horizon(series: Series, table: SeriesTable, history: int, horizon: int) -> Series:
    where, end = f"{table.file_names[series.files[-1]]}: the series {series.name}", series.observed
    if end < history:
        raise InputError(f"{where} has {end} values, and a forecast needs the last {history}. Give it more.")
    if len(series.times) >= end + horizon:
        return series[end - history : end + horizon]
    if known := [each.name for each in table.layout.covariates if each.role == "known"]:
        raise InputError(
            f"{where} needs {horizon} more rows with {known[0]} and an empty target. Give those with --data."
        )
    window = series[np.arange(end - history, end + horizon).clip(max=end - 1)]
    window.times[history:], window.target[history:] = table.step.after(window.times[history - 1], horizon), np.nan
    return window


def _forecast(model: nn.Module, batch: Batch) -> Tensor:
    quantiles: Tensor = model(*(batch[name] for name in _INPUTS))
    return quantiles


def _pinball(forecast: Tensor, future: Tensor) -> Tensor:
    """Gives rows x horizon x quantiles."""
    errors = (future[..., None] - forecast).unbind(2)
    return torch.stack([torch.maximum(q * each, (q - 1) * each) for q, each in zip(QUANTILES, errors, strict=True)], 2)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    losses: Tensor = _pinball(_forecast(model, batch), batch["future"]).sum(2).mean(1) / batch["scale"]
    return losses


def quantile_risks(forecast: Tensor, future: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Twice the quantile loss over the size of the targets, both summed over all rows. The first is their mean."""
    totals, size = 2 * _pinball(forecast.double(), future.double()).sum(1), future.double().abs().sum(1)
    each = {f"q_risk_{round(100 * q)}": (total, size) for q, total in zip(QUANTILES, totals.unbind(1), strict=True)}
    return {"q_risk": (totals.mean(1), size)} | each


def _seasonal_naive(season: int, model: nn.Module, batch: Batch) -> dict[str, Any]:
    """Repeats the last season."""
    last, horizon = batch["observed"][:, -season:, 0], batch["future"].shape[1]
    forecast = last.repeat(1, -(-horizon // season))[:, :horizon, None].expand(-1, -1, len(QUANTILES))
    return {"seasonal_naive_q_risk_50": quantile_risks(forecast, batch["future"])["q_risk_50"]}


def _quantiles(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """They are sorted, since nothing else keeps them from crossing."""
    columns = _forecast(model, batch).sort(2).values.unbind(2)
    quantiles = {f"q{round(100 * q)}": column for q, column in zip(QUANTILES, columns, strict=True)}
    return {"series": batch["series"], "times": batch["times"], **quantiles}
