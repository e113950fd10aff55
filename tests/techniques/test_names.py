import os
import subprocess
import sys

CHECK = """
from rampup import Recipe
from rampup.techniques.registry import optimizer_of
print(optimizer_of(Recipe(optimizer="MyLamb")).title)
"""


def test_an_optimizer_may_be_registered_with_capitals(tmp_path):
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[rampup.techniques]\noptimizer.MyLamb = rampup.techniques.lamb:lamb\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    shown = subprocess.check_output([sys.executable, "-c", CHECK], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert shown == "LAMB\n"
