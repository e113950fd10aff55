import pytest
from marks import slow
from torch.testing import assert_close

from rampup import InputError


@pytest.mark.parametrize("days", [50, slow(1000)])
def test_periods_resume_inside_and_between_them_on_other_ranks(train, tmp_path, days):
    for steps, devices in ((7, 2), (20, 3), (days * 3 // 2, 1)):
        train("by_day", days=days, out=tmp_path / "run", max_steps=steps, devices=devices)
    resumed, unbroken = train("by_day", days=days, out=tmp_path / "run"), train("by_day", days=days)
    assert_close(resumed.weights, unbroken.weights, rtol=0, atol=1e-9)
    assert [each["name"] for each in resumed["periods"]] == [f"day {day}" for day in range(days)]
    assert resumed["metrics"] == unbroken["metrics"]
    assert resumed["samples"] == 60 * days


def test_periods_of_one_step_can_still_be_stopped(train, tmp_path):
    stopped = train("by_day", days=50, signal_on=5, batch_size=60, out=tmp_path / "run")
    assert stopped["status"] == "interrupted"
    assert len(stopped["periods"]) == 5
    assert train("by_day", days=50, signal_on=5, batch_size=60, out=tmp_path / "run")["resumed_from_step"] == 5


def test_patience_needs_validation_rows(train):
    with pytest.raises(InputError, match="no valid= rows"):
        train("by_day", days=2, patience=2)


def test_a_small_first_period_does_not_let_batch_norm_be_cut(train):
    with pytest.raises(InputError, match="batch_norm=local"):
        train("growing", micro_batch_size=8)
