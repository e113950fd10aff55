from pathlib import Path

import numpy as np
import pictures
import pytest
from pictures import PIXELS
from torch.testing import assert_close

import rampup

dali = pytest.importorskip("nvidia.dali")

EXAMPLE = Path(__file__).parents[2] / "examples" / "dali_images.py"


@pytest.mark.parametrize("stick", [False, True])
def test_fixed_shards_hold_the_rows_of_dalis_own_reader(tmp_path, stick):
    pictures.save_lmdb(tmp_path)
    images = rampup.read_images(tmp_path)["train"]
    for shard in range(4):
        shards = {"shard_id": shard, "num_shards": 4, "stick_to_shard": stick}
        with (pipeline := dali.Pipeline(1, 1, None)):
            pipeline.set_outputs(*dali.fn.readers.caffe2(path=str(tmp_path / "training"), **shards))
        loader = rampup.Loader(
            range(len(images)), 8, shuffle=False, **shards, collate=lambda rows: {"row": np.array(rows)}
        )
        for row in [row for _ in range(5) for batch in loader for row in batch["row"][batch.mask]]:
            encoded, label = (np.asarray(each[0]) for each in pipeline.run())
            assert encoded.tobytes() == images.stored(row)
            assert label.item() == images.labels[row]


def decoded(device):
    def graph(image, device):
        return {"image": dali.fn.decoders.image(image, device=device, output_type=dali.types.GRAY)}

    rows = {"image": np.array([pictures.png(each) for each in PIXELS], object), "row": np.arange(102)}
    for batch in rampup.Loader(rows, 25, rank=1, world_size=2, transform=rampup.Dali(graph), to="torch"):
        assert batch["image"].device.type == device
        yield np.array_equal(batch["image"].cpu()[..., 0], PIXELS[batch["row"].numpy()])


def test_a_pipeline_decodes_this_ranks_rows():
    assert list(decoded("cpu")) == [True] * 5


@pytest.mark.gpu
def test_on_a_gpu_they_stay_there():
    assert list(decoded("cuda")) == [True] * 5


def test_the_example_learns_and_augments_alike_on_one_rank_and_two(train, tmp_path):
    pictures.save_folders(tmp_path / "images")
    one, two = (
        train(str(EXAMPLE), data=tmp_path / "images", optimizer="sgd", lr=0.02, epochs=8, devices=n) for n in (1, 2)
    )
    assert_close(two.weights, one.weights, rtol=0, atol=1e-4)
    assert two["metrics"]["test"]["accuracy"] > 0.8
