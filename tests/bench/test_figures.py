from types import SimpleNamespace

import pytest

from rampup.bench.comparing import compare
from rampup.bench.outputs import read_metrics
from rampup.bench.results import Row, Spread, Sweep
from rampup.bench.scaling import scaling_curves
from rampup.launch import gpus


def row(speeds, devices=1, scaling="strong", status="completed", **metrics):
    spreads = {name: Spread.of([value]) for name, value in metrics.items()}
    spreads |= {"samples_per_second": Spread.of(speeds)} if speeds else {}
    plain = dict.fromkeys(("name", "system", "benchmark", "capability", "command"), "x")
    layout = {"params": {"devices": devices}, "varied": ["devices"], "devices": devices, "scaling": scaling}
    return Row(
        **plain, **layout, status=status, repeats=3, metrics=spreads, message=None, machine=None, data_label=None
    )


@pytest.mark.parametrize(("count", "interval"), [(3, (1, 3)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15))])
def test_the_interval_is_that_of_the_sign_tests_tables(count, interval):
    spread = Spread.of(range(1, count + 1))
    assert (spread.low, spread.high) == interval


@pytest.mark.parametrize(
    ("scaling", "on_two", "on_four"), [("strong", 100 / 0.6, 100 / 0.4), ("weak", 200 / 1.1, 400 / 1.15)]
)
def test_efficiency_and_the_projection_match_a_hand_calculation(scaling, on_two, on_four):
    rows = [row([100], 1, scaling, batch_size=100), row([150], 2, scaling, all_reduce_seconds=0.1)]
    _, two, four, *_ = scaling_curves(rows)[0].points
    assert (two.efficiency, two.projection_error) == pytest.approx((0.75, on_two / 150 - 1))
    assert four.samples_per_second is None
    assert four.projected == pytest.approx(on_four)


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        (row([80, 81, 79]), "slower"),
        (row([120, 121, 119]), "faster"),
        (row([60, 85, 130]), "too noisy"),
        (row([97, 97.1, 96.9]), "same"),
        (row([50]), "too few repeats"),
        (row([], status="out_of_memory"), "broken"),
    ],
)
def test_only_a_change_beyond_the_noise_and_the_tolerance_counts(after, verdict):
    sweeps = (Sweep(file="", runs=[each], curves=[]) for each in (row([100, 101, 99]), after))
    assert compare(*sweeps, 0.05)[0].verdict == verdict


def test_figures_are_read_from_json_or_by_a_pattern():
    text = 'speed: 5\nDLLL {"type": "LOG", "data": {"train.total_ips": 812.5}}\n'
    text += '{\n "loss": 2}\nspeed: 1,234.5 img/s\n{oops'
    assert read_metrics(text, {})[0] == {"samples_per_second": 812.5, "train.total_ips": 812.5, "loss": 2}
    assert read_metrics(text, {"speed": r"speed: ([\d,.]+)", "top1": r"top1 (\d+)"}) == ({"speed": 1234.5}, ["top1"])


def test_power_is_added_over_the_gpus_and_only_the_timed_window_counts(monkeypatch):
    def lacking(gpu):
        raise LookupError

    readings = {
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=40 * gpu),
        "nvmlDeviceGetMemoryInfo": lacking,
    }
    nvml = SimpleNamespace(NVMLError=LookupError, **readings)
    monkeypatch.setattr(gpus, "_nvml", lambda: nvml)
    meter = gpus.Meter([gpus.Gpu(str(handle), "", (9, 0), handle) for handle in (1, 2)])
    for moment, watts in ((0, 50), (10, 100), (11, 200)):
        nvml.nvmlDeviceGetPowerUsage = lambda gpu, watts=watts: 1000 * watts
        monkeypatch.setattr(gpus, "time", SimpleNamespace(time=lambda moment=moment: moment))
        meter.sample()
    assert meter.between(9, 13) == pytest.approx({"gpu_utilization": 0.6, "power_watts": 300, "energy_joules": 1200})


@pytest.mark.gpu
def test_nvml_reads_a_real_gpu():
    (meter := gpus.Meter(gpus.find_gpus()[:1])).sample()
    assert len(gpus.find_gpus()) > 0
    assert "gpu_memory_bytes" in meter.between(0, 1e12)
