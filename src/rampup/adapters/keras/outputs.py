"""A Keras model's outputs, each with its targets, its weights, its loss and its metrics."""

from collections.abc import Mapping
from typing import Any

from rampup.adapters.keras.scoring import Score, as_loss, as_metric, class_weights, name_of
from rampup.errors import InputError, unknown


class Outputs:
    """A setting may be one for all outputs, or a list or a dict with one for each."""

    def __init__(
        self,
        model: Any,
        keras: Any,
        targets: Any,
        sample_weight: Any,
        class_weight: Mapping[int, float] | None,
        *,
        loss: Any,
        loss_weights: Any,
        metrics: Any,
        weighted_metrics: Any,
    ) -> None:
        self._names, self._class_weight = _output_names(model), class_weight
        if (several := len(self._names) > 1) and class_weight:
            raise InputError("class_weight is for a model with one output. Give sample_weight a column for each.")
        self._targets = self._names if several and targets == "y" else self._by_output(targets)
        self._weights, self._loss_weights = self._by_output(sample_weight), self._by_output(loss_weights)
        self._losses = [None if each is None else as_loss(each, keras) for each in self._by_output(loss)]
        self._metrics: dict[str, tuple[int, Score, bool]] = {}  # each with its output, and whether it is weighted
        for given, is_weighted in ((metrics, False), (weighted_metrics, True)):
            for number, listed in enumerate(self._metrics_by_output(given or ())):
                for name, metric in _named(listed).items():
                    name = f"{self._names[number]}_{name}" if several else name
                    name = f"weighted_{name}" if name in self._metrics else name
                    self._metrics[name] = number, as_metric(name, metric, keras), is_weighted

    @property
    def first_metric(self) -> str:
        return next(iter(self._metrics), "")

    def loss(self, predicted: Any, batch: Any, training: bool) -> Any:
        """Masked means of several outputs have no common divisor, so their sum is a scalar."""
        terms = []
        for number, (output, loss) in enumerate(zip(self._listed(predicted), self._losses, strict=True)):
            if loss is not None:
                truth, weights = batch[self._targets[number]], self._weights_of(number, batch)
                if self._class_weight and training:
                    weights = class_weights(self._class_weight, truth, output)
                factor = self._loss_weights[number]
                terms.append((1 if factor is None else factor, loss(truth, output, weights)))
        if not any(isinstance(value, tuple) for _, value in terms):
            return sum(factor * value for factor, value in terms)
        if len(terms) == 1:
            ((factor, (totals, counts)),) = terms
            return factor * totals, counts
        return sum(factor * _mean(value) for factor, value in terms)

    def metrics(self, predicted: Any, batch: Any) -> dict[str, Any]:
        outputs = self._listed(predicted)
        return {
            name: metric(
                batch[self._targets[number]], outputs[number], self._weights_of(number, batch) if weighs else None
            )
            for name, (number, metric, weighs) in self._metrics.items()
        }

    def _weights_of(self, number: int, batch: Any) -> Any:
        return None if self._weights[number] is None else batch[self._weights[number]]

    def _listed(self, predicted: Any) -> list[Any]:
        if isinstance(predicted, Mapping):
            return [predicted[name] for name in self._names] if self._names != [""] else list(predicted.values())
        outputs = list(predicted) if isinstance(predicted, list | tuple) else [predicted]
        if len(outputs) != len(self._names):
            raise InputError("Several outputs need names. Build the model as keras.Model(inputs, outputs).")
        return outputs

    def _by_output(self, given: Any) -> list[Any]:
        if isinstance(given, Mapping):
            for name in given.keys() - set(self._names):
                raise unknown("output", name, self._names)
            return [given.get(name) for name in self._names]
        if not isinstance(given, list | tuple):
            return [given] * len(self._names)
        if len(given) != len(self._names):
            raise InputError(f"The model has {len(self._names)} output(s), and {given!r} has {len(given)} entries.")
        return list(given)

    def _metrics_by_output(self, given: Any) -> list[Any]:
        is_by_name = isinstance(given, Mapping) and given.keys() <= set(self._names)
        return self._by_output(given) if is_by_name or (len(self._names) > 1 and given) else [given] * len(self._names)


def _output_names(model: Any) -> list[str]:
    if not hasattr(model, "output_names"):
        return [""]
    return list(model.output if isinstance(model.output, Mapping) else model.output_names)


def _named(metrics: Any) -> dict[str, Any]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    listed = metrics if isinstance(metrics, list | tuple) else [] if metrics is None else [metrics]
    return {name_of(each): each for each in listed}


def _mean(value: Any) -> Any:
    return value[0].sum() / value[1].sum() if isinstance(value, tuple) else value.mean()
