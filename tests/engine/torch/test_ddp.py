import torch
import toys
from torch.testing import assert_close


def test_two_ranks_start_from_the_first_ones_weights_and_train_a_weight_that_thaws(train):
    many = train("shifted", unseeded=True, devices=2, epochs=2)
    assert_close(many.weights, train("shifted", epochs=2).weights, rtol=0, atol=1e-9)
    torch.manual_seed(0)
    assert not many.weights["inner.0.weight"].equal(toys.network().double()[0].weight)
