import pytest
import torch

from rampup.workloads.language import masked, paired

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word"]


def save_checkpoint(folder, family, dtype):
    import transformers

    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    if family == "bert":
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(WORDS), **sizes))
    else:
        parts = ("layers", "attention_heads", "ffn_dim")
        sizes = {f"{side}_{part}": 1 for side in ("encoder", "decoder") for part in parts}
        config = transformers.BartConfig(vocab_size=len(WORDS), d_model=4, **sizes)
        model = transformers.BartForConditionalGeneration(config)
    model.to(dtype).save_pretrained(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("family", "workload"), [("bert", masked.bert), ("bart", paired.bart)])
def test_a_16_bit_checkpoint_trains_from_float32_weights(tmp_path, family, workload, dtype):
    save_checkpoint(tmp_path, family, dtype)
    model = workload(pretrained=str(tmp_path), rows=8).model()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_timm_builds_float32_weights_from_a_16_bit_checkpoint(tmp_path, monkeypatch):
    """The classifiers and the detectors' backbones all come through timm."""
    import timm

    from rampup.workloads import classification

    saved = timm.create_model("resnet50").half().state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: saved)
    model = classification.resnet50(pretrained=True, rows=8).model()
    first = next(model.parameters())
    assert first.dtype == torch.float32
    assert torch.equal(first, saved["conv1.weight"].float())
