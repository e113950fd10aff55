import subprocess
import sys

PROGRAM = """
import jax
from rampup.engine.jax.compile_cache import use_compile_cache

use_compile_cache(True)
jax.jit(lambda kept: kept + 1)(1.0)
use_compile_cache(False)
jax.jit(jax.numpy.tanh)(1.0)
"""


def test_programs_are_kept_on_disk_only_while_the_recipe_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    kept = [path.name for path in tmp_path.glob("rampup/jax/*")]
    assert any("lambda" in name for name in kept)
    assert not any("tanh" in name for name in kept)
