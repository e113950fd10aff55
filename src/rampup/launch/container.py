"""The words that start a command in a container: Docker or Podman on this machine, pyxis or Apptainer under srun."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from rampup.errors import InputError
from rampup.runs.files import Record

GpuLabels = Sequence[int | str]

# Apptainer passes the variables on and mounts the home folder, so the host's packages would shadow the image's.
_WITHOUT_THE_HOSTS_PYTHON = ("env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONNOUSERSITE=1")


class Container(Record):
    """Its `repr` is part of the name of a sweep's run, so its members may not change."""

    engine: str
    image: str
    build: list[str] = []  # the command that makes the image
    mounts: dict[str, str] = {}  # by the path inside, the host's

    def words(self, folder: str | None, gpus: GpuLabels, name: str = "", variables: Iterable[str] = ()) -> list[str]:
        """Gives what goes before the command, which runs in `folder`. For pyxis those are options of srun.

        Only Docker and Podman need a `name` and `variables`. The latter go by name, so no value shows in `ps`.
        """
        if self.engine in ("docker", "podman"):
            return self._docker_words(folder, gpus, name, variables)
        for path in self.mounts.values():
            if re.search("[,:]", path):
                raise InputError(
                    f"A container cannot mount {path!r}, since it has a comma or a colon. Use another path."
                )
        if self.image.startswith("-"):
            raise InputError(f"{self.image!r} is not a container image. Give a file or an address.")
        if self.engine == "pyxis":
            mounts = ",".join(f"{outside}:{inside}" for inside, outside in self.mounts.items())
            return [f"--container-image={self.image}", f"--container-mounts={mounts}", f"--container-workdir={folder}"]
        places = ["--bind", ",".join(self.mounts), "--pwd", str(folder)]
        return [*_WITHOUT_THE_HOSTS_PYTHON, "apptainer", "exec", *(["--nv"] if gpus else []), *places, self.image]

    def _docker_words(self, folder: str | None, gpus: GpuLabels, name: str, variables: Iterable[str]) -> list[str]:
        words = [self.engine, "run", "--rm", "--name", name, "--ipc=host"]
        if self.engine == "podman":
            words += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
        elif gpus:
            words += ["--gpus", _fields([f"device={','.join(map(str, gpus))}"])]
        for inside, outside in self.mounts.items():
            words += ["--mount", _fields(["type=bind", f"source={outside}", f"target={inside}"])]
        words += [word for variable in variables for word in ("--env", variable)]
        return [*words, *(["--workdir", folder] if folder else []), "--", self.image]


def _fields(fields: list[str]) -> str:
    """Joins fields into a line of CSV, which is how the engines read these options."""
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")
