import runpy
from pathlib import Path

import pytest

import rampup

ROOT = Path(__file__).parents[1]

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    PROTOTYPES = runpy.run_path(ROOT / "benchmarks/speed_suite.py")["PROTOTYPES"]


@pytest.mark.slow
@pytest.mark.usefixtures("shared_launcher")
@pytest.mark.parametrize("name", PROTOTYPES)
def test_a_prototype_of_the_suite_takes_two_steps(name, real_data, tmp_path):
    file, folder = PROTOTYPES[name]
    result = rampup.train(ROOT / file, data=real_data / folder, max_steps=2, out=tmp_path)
    assert (result["status"], result["steps"]) == ("completed", 2)
