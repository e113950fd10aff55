"""The expected values come from Hugging Face's own `Trainer`."""

import pytest
import torch
import trainer_toys
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from trainer_toys import trainer

import rampup


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1, 3.0], dtype=torch.float64))
        return (loss, outputs) if return_outputs else loss


def trained(**arguments):
    torch.manual_seed(0)
    (own := trainer(**arguments)).train()
    return own


@pytest.mark.parametrize(
    "arguments",
    [
        {"kind": Weighted, "num_train_epochs": 1.5, "lr_scheduler_type": "cosine", "data_seed": 5},
        {"max_steps": 5, "gradient_accumulation_steps": 2, "optim": "sgd", "max_grad_norm": 0, "count": 40},
        {"gradient_accumulation_steps": 4, "dataloader_drop_last": True},
        {"dataloader_drop_last": True, "label_smoothing_factor": 0.1, "max_grad_norm": 0.01},
    ],
)
def test_it_reaches_the_trainers_weights(arguments, tmp_path):
    rampup.train(rampup.from_trainer(lambda: trainer(**arguments)), out=tmp_path, quiet=True)
    assert_close(load_file(tmp_path / "model.safetensors"), trained(**arguments).model.state_dict(), rtol=0, atol=1e-8)


def test_a_language_model_with_padding_and_accumulation_reaches_the_trainers_weights(tmp_path):
    def collate(rows):
        batch = trainer_toys.collate(rows)
        return batch | {"labels": batch["input_ids"].masked_fill(~batch["attention_mask"], -100)}

    def build():
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=12, **sizes)).double()
        arguments = trainer_toys.arguments(gradient_accumulation_steps=2, optim="sgd")
        return transformers.Trainer(model, arguments, collate, trainer_toys.sentences(61, 0))

    rampup.train(rampup.from_trainer(build), out=tmp_path, quiet=True)
    torch.manual_seed(0)
    (own := build()).train()
    assert_close(load_file(tmp_path / "model.safetensors"), own.model.state_dict(), rtol=0, atol=1e-8)


def test_two_ranks_give_its_weights_and_its_scores(train):
    own, result = trained(), train(trainer_toys.__file__, devices=2)
    assert_close(result.weights, own.model.state_dict(), rtol=0, atol=1e-8)
    scores = own.evaluate()
    assert result["metrics"]["valid"] == pytest.approx({name: scores[f"eval_{name}"] for name in ("accuracy", "loss")})
    assert result["quality_measure"] == "accuracy"


def test_the_techniques_apply(tmp_path):
    changes = {"optimizer": "soap", "decay": "linear", "cooldown": 0.5, "resident": True, "group_by_length": True}
    result = rampup.train(trainer_toys.workload(), out=tmp_path, quiet=True, epochs=10, fused=True, **changes)
    assert result["metrics"]["valid"]["accuracy"] > 0.9


class OwnStep(transformers.Trainer):
    def training_step(self, *arguments):
        return 2 * super().training_step(*arguments)


class Pruning(transformers.TrainerCallback):
    pass


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"kind": OwnStep}, "OwnStep.training_step"),
        ({"callbacks": [Pruning()]}, "the callback Pruning"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(arguments, name):
    with pytest.raises(rampup.InputError, match=f"{name}.*rampup scale --valid"):
        rampup.from_trainer(lambda: trainer(**arguments))
