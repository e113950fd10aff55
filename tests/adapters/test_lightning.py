"""The expected values come from Lightning's own trainer."""

import lightning
import lightning_toys
import pytest
import torch
from lightning.pytorch import callbacks
from lightning_toys import Module, loaders
from safetensors.torch import load_file
from torch.testing import assert_close

import rampup

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def fitted(scheduler="one cycle", count=100, **arguments):
    torch.manual_seed(0)
    trainer = lightning.Trainer(accelerator="cpu", **QUIET, **arguments)
    trainer.fit(module := Module(scheduler), *loaders(count))
    return module.state_dict(), trainer.callback_metrics


@pytest.mark.parametrize(
    ("scheduler", "count", "arguments"),
    [
        ("by epoch", 100, {"max_epochs": 3, "gradient_clip_val": 0.1}),
        ("one cycle", 100, {"max_steps": 17}),
        ("plateau", 100, {"max_epochs": 6}),
        (None, 128, {"max_epochs": 2, "accumulate_grad_batches": 3}),
    ],
)
def test_it_reaches_the_weights_of_lightnings_trainer(scheduler, count, arguments, tmp_path):
    train, valid = loaders(count)
    trainer = lightning.Trainer(accelerator="cpu", **arguments)
    workload = rampup.from_lightning(
        lambda: Module(scheduler), train=train, valid=valid, trainer=trainer, monitor="steps_accuracy"
    )
    rampup.train(workload, out=tmp_path, quiet=True)
    assert_close(load_file(tmp_path / "model.safetensors"), fitted(scheduler, count, **arguments)[0], rtol=0, atol=1e-8)


def test_two_ranks_and_a_resume_give_its_weights_and_its_logged_scores(train, tmp_path):
    weights, scores = fitted(max_epochs=4)
    train(lightning_toys.__file__, out=tmp_path / "run", devices=2, max_steps=10)
    result = train(lightning_toys.__file__, out=tmp_path / "run", devices=2)
    assert_close(result.weights, weights, rtol=0, atol=1e-8)
    assert result["metrics"]["valid"] == pytest.approx(
        {name: float(scores[name]) for name in result["metrics"]["valid"]}
    )
    assert result["metrics"]["valid"]["rows"] == 37


def test_a_datamodule_and_callbacks_give_the_loaders_the_monitor_and_the_patience():
    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.train, self.valid = loaders()

        def train_dataloader(self):
            return self.train

        def val_dataloader(self):
            return self.valid

    stopping = callbacks.EarlyStopping("val_f1", patience=2, mode="max")
    workload = rampup.from_lightning(Module, datamodule=Data(), epochs=3, callbacks=[stopping], margin="3%")
    assert (workload.recipe.batch_size, workload.recipe.patience, workload.higher_is_better) == (16, 2, True)
    assert next(iter(workload.evaluate(workload.model(), workload.valid))) == "val_f1"


def test_another_optimizer_takes_the_modules_place(tmp_path):
    changes = {"optimizer": "muon", "decay": "linear", "cooldown": 0.5, "batch_size": 32, "fused": True}
    result = rampup.train(lightning_toys.workload(), out=tmp_path, quiet=True, **changes)
    assert result["curve"][-1]["metrics"]["val_loss"] < result["curve"][0]["metrics"]["val_loss"]


class Manual(Module):
    automatic_optimization = False


class OwnBackward(Module):
    def on_after_backward(self):
        self.net[0].weight.grad.zero_()


class TwoOptimizers(Module):
    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters()) for each in (self.net[0], self.net[4])]


@pytest.mark.parametrize(
    ("module", "arguments", "name"),
    [
        (Manual, {}, "manual optimization"),
        (OwnBackward, {}, "on_after_backward"),
        (TwoOptimizers, {}, "2 optimizers"),
        (Module, {"callbacks": [callbacks.StochasticWeightAveraging(0.01)]}, "StochasticWeightAveraging"),
        (Module, {"limit_train_batches": 1}, "limit_train_batches"),
        (Module, {"gradient_clip_algorithm": "value"}, "gradient_clip_algorithm"),
        (Module, {"precision": "bf16-true"}, "bf16-true"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(module, arguments, name):
    with pytest.raises(rampup.InputError, match=f"{name}.*rampup scale --valid"):
        rampup.from_lightning(module, train=loaders()[0], epochs=1, **arguments)


def test_a_datamodules_batch_hook_and_the_batchs_number_count_as_in_lightning(tmp_path):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loaders(96)[0]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 5 * batch[0], batch[1]

    class Numbered(Module):
        def training_step(self, batch, batch_idx):
            self.log("lr", self.lr_schedulers().get_last_lr()[0])
            return super().training_step((batch[0] + batch_idx, batch[1]), batch_idx)

    arguments = {"max_epochs": 2, "accumulate_grad_batches": 2, "strategy": "auto"}
    rampup.train(rampup.from_lightning(Numbered, datamodule=Data(), **arguments), out=tmp_path, quiet=True)
    torch.manual_seed(0)
    lightning.Trainer(accelerator="cpu", **QUIET, **arguments).fit(module := Numbered(), datamodule=Data())
    assert_close(load_file(tmp_path / "model.safetensors"), module.state_dict(), rtol=0, atol=1e-8)


class Annealed(Module):
    shift = 0.1

    def on_fit_start(self):
        self.scale = torch.tensor(2.0)

    def on_train_epoch_start(self):
        for group in self.optimizers().param_groups:
            group["lr"] /= 2
        if self.current_epoch == 1:
            self.net[0].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return super().training_step((self.scale * batch[0] + self.shift, batch[1]), batch_idx)

    def on_train_epoch_end(self):
        self.shift += float(self.trainer.callback_metrics["steps_accuracy"]) / 10


@pytest.mark.parametrize("steps", [10, 14])
def test_hooks_run_in_lightnings_order_and_once_across_a_resume(steps, tmp_path):
    train, valid = loaders()
    workload = rampup.from_lightning(
        lambda: Annealed(None), train=train, valid=valid, epochs=3, monitor="steps_accuracy"
    )
    rampup.train(workload, out=tmp_path, max_steps=steps, quiet=True)
    rampup.train(workload, out=tmp_path, resume=True, quiet=True)
    torch.manual_seed(0)
    lightning.Trainer(accelerator="cpu", max_epochs=3, **QUIET).fit(module := Annealed(None), *loaders())
    assert_close(load_file(tmp_path / "model.safetensors"), module.state_dict(), rtol=0, atol=1e-8)


def test_a_module_with_its_own_loaders_is_set_up_for_each_stage():
    class WithData(Module):
        def setup(self, stage):
            setattr(self, f"{stage}_loader", loaders()[stage == "test"])

        def train_dataloader(self):
            return self.fit_loader

        def test_dataloader(self):
            return self.test_loader

    assert len(rampup.from_lightning(WithData, epochs=1).test.dataset) == 37
