"""Molecules from XYZ files, each with one number to learn."""

import math
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.paths import find_files, is_hidden
from rampup.readers.entries import Entry, naming, other_files, passed_over, require_no_copies
from rampup.readers.options import TableOptions
from rampup.readers.splits import files_by_split
from rampup.readers.tables.loading import load_table, place_of
from rampup.readers.tables.raw import Column, Head
from rampup.readers.texts import read_lines

ELEMENTS = """
H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr Rb Sr Y Zr Nb Mo Tc
Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po
At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
""".split()  # noqa: SIM905
MOST_ATOMS = 1000

_NUMBERS = {name.lower(): number for number, name in enumerate(ELEMENTS, 1)} | {str(n): n for n in range(1, 119)}
_XYZ = re.compile(r".*\.(ext)?xyz(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
_TAR = re.compile(r".*\.(tar(\.(gz|bz2|xz|zst))?|tgz)", re.IGNORECASE)
_TABLE = re.compile(r"(?!readme|licen[cs]e).*\.(csv|tsv|txt|dat|parquet|jsonl)(\.gz)?", re.IGNORECASE)
_FILE_NAMES = ("file", "filename", "file_name", "path", "name", "molecule", "molecule_name", "id")
_QM9 = ("a", "b", "c", "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "u0", "u", "h", "g", "cv")  # after "gdb N"
_ENERGIES = ("energy", "e", "total_energy", "u0")


class Molecule(NamedTuple):
    where: str  # its file, and its line if the file has several
    name: str  # of its file, from the data's folder
    elements: NDArray[np.int64]  # atomic numbers
    positions: NDArray[np.float64]
    comment: str


class Molecules(NamedTuple):
    by_split: dict[str, list[Molecule]]
    targets: dict[str, NDArray[np.float64]]  # by split
    target_name: str
    remarks: list[str]


def read_molecules(path: Path, target: str | None, options: TableOptions) -> Molecules:
    """The target is a key of the comment lines, or else a column of the one table that lies beside the files."""
    molecules, files = find_molecules(path, options.encoding)
    by_file: dict[str, list[Molecule]] = {}
    for each in molecules:
        by_file.setdefault(each.name, []).append(each)
    splits = {
        split: [each for name in names for each in by_file[name]]
        for split, names in files_by_split(list(by_file), str).items()
    }
    others = other_files([path], files)
    stated = _properties(molecules[0])
    tables = [file for file in others if _TABLE.fullmatch(file.name)]
    if tables and math.isfinite(_number(molecules[0].comment)):  # A number without a name may be an id.
        stated = {}
    if name := next((name for name in ([target.lower()] if target else _ENERGIES) if name in stated), None):
        values = {each.where: _stated(each, name) for each in molecules}
        remarks = passed_over(others)
    elif len(tables) == 1:
        values, name, remarks = _from_table(tables[0], molecules, target, options)
        remarks += passed_over([file for file in others if file not in tables])
    else:
        raise InputError(
            f"{molecules[0].where} has no {target or 'energy'} in its comment line, which gives: "
            f"{', '.join(stated) or 'nothing'}. Choose one with --set target_column=NAME, or put one table of file "
            "names and values beside the files."
        )
    targets = {split: np.array([values[each.where] for each in some]) for split, some in splits.items()}
    return Molecules(splits, targets, name, remarks)


def find_molecules(path: Path, encoding: str | None) -> tuple[list[Molecule], list[Path]]:
    """Also gives the files that held them."""
    found = find_files([path], lambda file: bool(_XYZ.fullmatch(file.name) or _TAR.fullmatch(file.name)), "XYZ files")
    require_no_copies(entries := list(map(Entry, found)))
    molecules: list[Molecule] = []
    for entry in entries:
        if _TAR.fullmatch(entry.name):
            for name, lines in _members(entry, encoding):
                molecules += _parsed(f"{entry}/{name}", f"{entry.inner_path}/{name}", lines)
        else:
            molecules += _parsed(str(entry), entry.inner_path, read_lines(entry.found.path, encoding))
    if not molecules:
        raise InputError(f"{path} holds no molecules. Give XYZ files.")
    return molecules, [each.path for each in found]


def _members(entry: Entry, encoding: str | None) -> list[tuple[str, list[str]]]:
    entry.require_fits_in_memory()
    members = []
    try:
        with entry.binary() as packed, naming(entry), tarfile.open(fileobj=packed, mode="r|") as archive:
            for member in archive:
                is_wanted = _XYZ.fullmatch(member.name) and not is_hidden(PurePosixPath(member.name).name)
                if is_wanted and member.isfile() and (file := archive.extractfile(member)):
                    members.append((member.name, file.read().decode(encoding or "utf-8-sig", "replace").splitlines()))
    except tarfile.TarError as error:
        raise InputError(f"{entry} cannot be read: {error}. If it was cut short, get it again.") from None
    return sorted(members)


def _parsed(file: str, name: str, lines: list[str]) -> Iterator[Molecule]:
    """A file may have several molecules, one after another."""
    start = 0
    while start < len(lines):
        if not (count := lines[start].strip()):
            start += 1
            continue
        if not count.isdecimal() or not 0 < int(count) <= MOST_ATOMS:
            raise InputError(
                f"{file}, line {start + 1}: {count[:40]!r} is not a count of 1 to {MOST_ATOMS:,} atoms. Mend it."
            )
        stop = start + 2 + int(count)
        if stop > len(lines):
            raise InputError(f"{file}, line {start + 1}: the file ends before these {count} atoms do. Get it again.")
        if re.search(r'pbc="[^"]*T|Lattice=(?!.*pbc="F F F")', lines[start + 1]):
            raise InputError(f"{file}, line {start + 2}: it is periodic, and only free molecules can be read.")
        atoms = [_atom(lines[number], f"{file}, line {number + 1}") for number in range(start + 2, stop)]
        elements, positions = map(np.array, zip(*atoms, strict=True))
        yield Molecule(f"{file}, line {start + 1}" if start else file, name, elements, positions, lines[start + 1])
        if lines[start + 1].startswith("gdb "):  # QM9 adds lines of its own.
            stop = next((line - 1 for line in range(stop, len(lines)) if lines[line].startswith("gdb ")), len(lines))
        start = stop


def _atom(line: str, where: str) -> tuple[int, list[float]]:
    symbol, *fields = line.split() or [""]
    if symbol.lower() not in _NUMBERS:
        raise InputError(f"{where}: {symbol[:20]!r} is no element. Give its symbol or its atomic number.")
    position = [_number(field) for field in fields[:3]]
    if len(position) < 3 or not all(map(math.isfinite, position)):
        raise InputError(f"{where}: {line.strip()[:60]!r} is not an element with three coordinates. Mend it.")
    return _NUMBERS[symbol.lower()], position


def _number(text: str) -> float:
    """QM9 writes some exponents as Mathematica does, and Fortran with a D."""
    try:
        return float(re.sub(r"\*\^|[dD]", "e", text))
    except ValueError:
        return math.nan


def _properties(molecule: Molecule) -> dict[str, float]:
    comment = molecule.comment.strip()
    if comment.startswith("gdb "):
        return dict(zip(_QM9, map(_number, comment.split()[2:]), strict=False))
    if math.isfinite(alone := _number(comment)):
        return {"energy": alone}
    pairs = (
        (name.lower(), _number(value.strip('",')))
        for name, value in re.findall(r'(\w+)\s*[=:]\s*("[^"]*"|\S+)', comment)
    )
    return {name: value for name, value in pairs if math.isfinite(value)}


def _stated(molecule: Molecule, name: str) -> float:
    if not math.isfinite(value := _properties(molecule).get(name, math.nan)):
        raise InputError(f"{molecule.where} has no {name} in its comment line, as the others do. Add it.")
    return value


def _from_table(
    table: Path, molecules: list[Molecule], target: str | None, options: TableOptions
) -> tuple[dict[str, float], str, list[str]]:
    """A row names a file, with or without its folder and its ending. By default the column after that is the target."""

    def choose(head: Head) -> dict[str, Column]:
        file = place_of(head.names, _FILE_NAMES) or 0
        place = place_of(head.names, [target, f"column {target}"] if target else _ENERGIES)
        if place is None and (target or (head.has_header and len(head.names) != 2) or len(head.names) < 2):
            raise InputError(
                f"{table} has the columns {', '.join(head.names)}. Choose one with --set target_column=NAME."
            )
        return {"name": Column("text", (file,)), "value": Column("number", (1 - file if place is None else place,))}

    loaded = load_table([Entry.of(table)], options, {*_FILE_NAMES, *_ENERGIES, (target or "energy").casefold()}, choose)
    values: dict[str, float | None] = {}
    for row in loaded.rows.to_pylist():
        if values.setdefault(_bare(row["name"] or ""), row["value"]) != row["value"]:
            raise InputError(f"{table} has two values for {row['name']}. Keep one.")
    found: dict[str, float] = {}
    taken: dict[str, str] = {}
    for each in molecules:
        if (other := taken.setdefault(_bare(each.name), each.where)) != each.where:
            raise InputError(
                f"{other} and {each.where} go by one name in {table}. Put their values in their comment lines."
            )
        if (value := values.get(_bare(each.name))) is None or not math.isfinite(value):
            raise InputError(f"{table} has no value for {each.where}. Add one, or remove that file.")
        found[each.where] = value
    unused = len(values) - len(found)
    remarks = loaded.remarks + [f"{unused:,} row(s) of {table.name} name no molecule"] * bool(unused)
    return found, f"{loaded.files[0].name_of('value')} of {table.name}", remarks


def _bare(name: str) -> str:
    return re.sub(r"(?i)\.(ext)?xyz(\.\w+)?$", "", re.split(r"[/\\]", name)[-1])
