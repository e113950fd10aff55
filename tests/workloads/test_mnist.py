import pytest
from marks import slow


@pytest.mark.parametrize("name", ["mnist", slow("mnist-keras"), slow("mnist-jax")])
def test_each_learns_the_synthetic_images_and_says_that_they_are_synthetic(train, name):
    result = train(f"={name}", optimizer="adam", lr=0.002, batch_size=64, epochs=0.4)
    assert result["data_label"].startswith("synthetic")
    assert result["metrics"]["test"]["accuracy"] > 0.5
