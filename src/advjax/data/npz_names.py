"""Which arrays of an .npz file are the images and the labels."""

import re
from collections.abc import Collection

from advjax.core.errors import InputError
from advjax.data.selection import SPLITS, choose_split
from advjax.data.wording import listed

IMAGE_NAMES = ("images", "image", "imgs", "x", "data", "inputs", "arr_0")
LABEL_NAMES = ("labels", "label", "y", "arr_1")
TARGET_NAMES = ("targets", "target")  # In a file with no other labels, these are the labels.
NO_SPLIT = ""
HOW_TO_SAVE = "np.savez(path, images=images, labels=labels)"


def choose_keys(keys: Collection[str], split: str) -> tuple[str, str]:
    """The keys of the images and the labels. A file without splits ignores `split`."""
    if "arr_2" in keys:
        raise InputError(
            f"It holds more than two unnamed arrays ({_listed(keys)}); name them: {HOW_TO_SAVE}."
        )
    images = _keys_by_split(keys, IMAGE_NAMES)
    labels = _keys_by_split(keys, TARGET_NAMES) | _keys_by_split(keys, LABEL_NAMES)
    splits = images.keys() - {NO_SPLIT}
    if not splits:
        chosen = NO_SPLIT
    elif split in splits:
        chosen = split
    else:
        chosen, *others = choose_split(splits, split)
        if others:
            raise InputError(f"Both {chosen} and {others[0]} could be meant; set split to one.")
    return (
        _only_match(images.get(chosen, []), "images", keys),
        _only_match(labels.get(chosen, []), f"{chosen} labels".strip(), keys),
    )


def choose_extras(keys: Collection[str], images_key: str, labels_key: str) -> dict[str, str]:
    """The keys of any "targets" and "class_names" that go with these images and labels."""
    (split,) = _keys_by_split([images_key], IMAGE_NAMES)
    targets = _keys_by_split(set(keys) - {labels_key}, TARGET_NAMES).get(split, [])
    names = _keys_by_split(keys, ("class_names",)).get(NO_SPLIT, [])
    found = {"targets": targets, "class_names": names}
    return {role: _only_match(each, role, keys) for role, each in found.items() if each}


def _keys_by_split(keys: Collection[str], names: tuple[str, ...]) -> dict[str, list[str]]:
    split = "|".join(SPLITS)
    pattern = rf"(?:({split})[_-]?)?(?:{'|'.join(names)})(?:[_-]?({split}))?"
    found: dict[str, list[str]] = {}
    for key in keys:
        if match := re.fullmatch(pattern, key.lower()):
            found.setdefault(match[1] or match[2] or NO_SPLIT, []).append(key)
    return found


def _only_match(matches: list[str], role: str, keys: Collection[str]) -> str:
    if not matches:
        raise InputError(
            f"No array is named as the {role} (it holds {_listed(keys)}); use {HOW_TO_SAVE}."
        )
    if len(matches) > 1:
        raise InputError(f"Any of {_listed(matches)} could be the {role}; save only one of them.")
    return matches[0]


def _listed(keys: Collection[str]) -> str:
    return listed(sorted(keys)) or "no arrays"
