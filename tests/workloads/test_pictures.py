import json

import numpy as np
from PIL import Image

from rampup.workloads.classification import resnet50


def test_a_prediction_and_an_export_have_the_levels_of_the_training_images(tmp_path):
    for name, level in {"dark": 160, "bright": 4000}.items():
        (tmp_path / name).mkdir()
        for number in range(2):
            Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / name / f"{number}.png")
    workload = resnet50(tmp_path, size="tiny")
    assert workload.open_rows(tmp_path / "dark")[0]["image"].unique().tolist() == [160 // 16]
    assert "levels 0 to 4095 scaled to 8 bits" in workload.data_label
    preprocessing = json.loads(workload.export_files()["preprocessing.json"])
    assert preprocessing["images of over 8 bits"] == {"black": 0, "white": 4095}
