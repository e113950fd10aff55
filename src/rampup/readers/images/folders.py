"""Which split and which class the pictures in each folder are of."""

import unicodedata
from collections.abc import Collection
from os.path import commonpath
from pathlib import Path

from rampup.errors import InputError
from rampup.readers.splits import by_split, split_folder, split_named, split_of

Tree = dict[Path, list[Path]]  # some folders, each with the folders at or below it that hold pictures


def classes_by_split(root: Path, folders: Collection[Path]) -> dict[str, dict[Path, str]]:
    """Reads `split/class/`, `class/split/` and `class/`, inside any wrappers. It omits pictures beside the splits."""
    shared = Path(commonpath(folders))
    wrappers = [each for each in (*reversed(shared.parents), shared) if root in each.parents]
    if lone_split := next((each for each in wrappers if split_named(each.name)), None):
        return _splits_first({lone_split: list(folders)})
    children = _children(shared, folders)
    return _splits_first(children) if _are_splits(children) else _classes_first(_class_folders(root, folders))


def _children(parent: Path, folders: Collection[Path]) -> Tree:
    children: Tree = {}
    for folder in folders:
        if folder != parent:
            children.setdefault(parent / folder.relative_to(parent).parts[0], []).append(folder)
    return children


def _are_splits(children: Tree) -> bool:
    mentioned = {split_of(child.name) for child in children}
    if len(mentioned) > 1 and None not in mentioned:
        return True
    if all(split_folder(f"{folder.relative_to(child)}/") for child in children for folder in children[child]):
        return False  # Each of them holds splits.
    return any(_is_split(child, folders) for child, folders in children.items())


def _is_split(child: Path, folders: list[Path]) -> bool:
    """With only pictures in it, `train` is the vehicle. `test_tube` is a class, unless it holds several."""
    if split := split_named(child.name):
        return split != "train" or folders != [child]
    return bool(split_of(child.name)) and len(folders) > 1


def _splits_first(splits: Tree) -> dict[str, dict[Path, str]]:
    classes, paths = {}, {}
    for split, tops in by_split(splits, lambda top: f"{top.name}/").items():
        for top in tops:
            for folder, own in _class_folders(top, splits[top]).items():
                classes[folder] = _class_name(own)
                paths[folder] = f"{split}/" if folder == own else f"{split}/{folder.relative_to(top)}/"
    found = by_split(paths, paths.__getitem__)  # It asks about train/val/cat/.
    return {split: {folder: classes[folder] for folder in folders} for split, folders in found.items()}


def _classes_first(classes: dict[Path, Path]) -> dict[str, dict[Path, str]]:
    paths = {folder: f"{folder.relative_to(own)}/" for folder, own in classes.items()}
    found = {"train": list(paths)}
    if all(map(split_of, paths.values())) or any(split_folder(path) in ("valid", "test") for path in paths.values()):
        found = by_split(paths, paths.__getitem__)
    if len(found) > 1 and (deep := next((folder for folder in paths if not split_of(folder.name)), None)):
        raise InputError(f"Is {deep} of the class {classes[deep].name} or {deep.name}? Lay them out as train/CLASS/.")
    return {split: {folder: _class_name(classes[folder]) for folder in each} for split, each in found.items()}


def _class_folders(top: Path, folders: Collection[Path]) -> dict[Path, Path]:
    """For each folder of pictures, its class's folder, which is at the first level below `top` that has several."""
    shared = Path(commonpath(folders))
    if len(folders) == 1 and shared != top:
        shared = shared.parent
    if shared in folders:
        raise InputError(
            f"The pictures right in {shared} are in no class's folder. Put each in a folder that is named after its "
            "class, and those under train/."
        )
    return {folder: child for child, below in _children(shared, folders).items() for folder in below}


def _class_name(folder: Path) -> str:
    """macOS may spell the é of one folder in two characters, and of another in one."""
    return unicodedata.normalize("NFC", folder.name)
