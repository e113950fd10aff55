"""A folder of prepared data. Readers of Parquet pass over the names that start with an underscore."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from rampup.readers.logs.roles import is_feature
from rampup.readers.tables.files import PREPARED
from rampup.readers.tables.raw import dropped_text
from rampup.runs.files import Stored


class Manifest(Stored):
    columns: dict[str, str]  # by role, the raw column
    files: int
    rows: int
    users: int | None = None
    sessions: int | None = None
    items: int
    first_time: datetime | None = None
    last_time: datetime | None = None
    dropped: dict[str, int] = {}  # rows, by reason
    not_numbers: dict[str, int] = {}  # values, by column. They are null, and their rows are kept.
    remarks: list[str] = []  # on files that were not read

    @property
    def features(self) -> list[str]:
        return list(filter(is_feature, self.columns))

    @property
    def losses(self) -> list[str]:
        """Says which rows, values and files were not used."""
        values = [f"{count:,} {name} value(s) not numbers" for name, count in self.not_numbers.items()]
        return [*dropped_text(self.dropped), *values, *self.remarks]


@dataclass(frozen=True)
class Prepared:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / PREPARED

    @property
    def interactions(self) -> Path:
        return self.path / "interactions.parquet"

    @property
    def given_test(self) -> Path:
        return self.path / "_test.parquet"

    def id_map(self, role: str) -> Path:
        return self.path / f"_{role}s.parquet"
