"""JAX's cache of compiled programs on disk, which it leaves off by default."""

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_FOLDER = str(platformdirs.user_cache_path("rampup") / "jax")
_MOST_BYTES = 2**30  # Beyond it, the programs that were used longest ago are dropped.


def use_compile_cache(wanted: bool) -> None:
    """Turns rampup's cache on or off. One that the user has set up stays as it is."""
    current = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if current != (None if wanted else _FOLDER):
        return
    jax.config.update("jax_compilation_cache_dir", _FOLDER if wanted else None)
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES if wanted else -1)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if wanted else 1)
    compilation_cache.reset_cache()
