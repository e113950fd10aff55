"""The best checkpoint is the best one, or the direction is asked for."""

import dataclasses

import pytest
import toys

import rampup
from rampup.direction import direction_by_name


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        (-1, "loss val_loss MAE valRMSE error top1_error dice_loss perplexity cross-entropy negative_log_likelihood"),
        (-1, "false_negative_rate falsePositives neg_elbo error_top5"),
        (1, "accuracy val_acc hr@10 f1 mIoU rougeL neg_mean_squared_error one_minus_wer"),
        (None, "score quality mirror glossary one_minus_accuracy neg_ll error_detection_f1"),
    ],
)
def test_a_metrics_name_says_its_direction_or_nothing(direction, names):
    assert {name: direction_by_name(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


def with_metric(name, function=toys.cross_entropy, **members):
    metrics = {"metrics": lambda model, batch: {name: function(model, batch)}}
    return dataclasses.replace(toys.mlp(valid_rows=100), **metrics, **members)


@pytest.mark.parametrize(("name", "members"), [("mae", {}), ("misfit", {"higher_is_better": False})])
def test_an_error_is_minimised_and_its_target_lies_below(tmp_path, name, members):
    result = rampup.train(with_metric(name, **members), target=0.6, out=tmp_path, quiet=True)
    qualities = [point["quality"] for point in result["curve"]]
    assert qualities[0] > 0.6 >= qualities[-1]
    assert result["metrics"]["valid"][name] == qualities[-1]


@pytest.mark.parametrize("changes", [{}, {"target": 0.1}, {"patience": 1}, {"epochs": 2}])
def test_an_error_by_an_unknown_name_is_asked_about(tmp_path, changes):
    with pytest.raises(rampup.InputError, match="Is a higher misfit better"):
        rampup.train(with_metric("misfit"), out=tmp_path, quiet=True, **changes)


def test_the_answer_yes_continues_the_run_and_the_answer_no_does_not_keep_its_worst_weights(tmp_path):
    def resumed(**members):
        return rampup.train(with_metric("misfit", **members), out=tmp_path, resume=True, quiet=True)

    with pytest.raises(rampup.InputError, match="Is a higher"):
        resumed()
    with pytest.raises(rampup.InputError, match="other direction"):
        resumed(higher_is_better=False)
    assert resumed(higher_is_better=True)["resumed_from_step"] == 20


def test_a_score_by_an_unknown_name_is_maximised(tmp_path):
    workload = with_metric("fit", lambda model, batch: -toys.cross_entropy(model, batch))
    result = rampup.train(workload, out=tmp_path, quiet=True)
    assert result["metrics"]["valid"]["fit"] == max(point["quality"] for point in result["curve"])
