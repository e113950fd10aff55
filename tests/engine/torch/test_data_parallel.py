import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize("options", [{"rows": 98}, {"form": "tokens", "micro_batch_size": 5}])
def test_replicas_in_one_process_train_as_one_device_does(train, options):
    many = train("mlp", devices=3, strategy="dp", **options)
    assert many["world_size"] == 1
    assert_close(many.weights, train("mlp", **options).weights, rtol=0, atol=1e-9)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_match_one(train):
    assert_close(train("mlp", devices=2, strategy="dp").weights, train("mlp").weights, rtol=0, atol=1e-9)
