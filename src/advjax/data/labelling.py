"""Which label each class name stands for. A wrong guess here would go unseen, so none is made."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from advjax.core.errors import InputError, check_count
from advjax.core.inputs import MAX_CLASSES
from advjax.data.wording import listed

ClassNames = Sequence[str] | Mapping[int, str] | None
IMAGENET_CLASSES = 1000
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,9})(?:[.,]00?)?")  # "1.000" could be a thousand.
_SCIENTIFIC = re.compile(r"([0-9])(?:\.([0-9]+))?[eE]\+0?([0-8])")  # As np.savetxt writes.
_NUMBER = re.compile(r"[-+−]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?")
_WORDNET_ID = re.compile(r"n[0-9]{8}")
_PLACEHOLDER_NAME = re.compile(r"LABEL_[0-9]+")  # The default of transformers' configs.
_CURE = "Give class_names, with these names at the model's labels, or use the labels as names."


def by_label(class_names: ClassNames) -> dict[int, str]:
    if class_names is None:
        return {}
    if isinstance(class_names, str | set | frozenset) or not isinstance(class_names, Iterable):
        raise InputError(
            f"class_names is {class_names!r}; give a list, in the order of the labels."
        )
    pairs = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
    named = {}
    for key, name in pairs:
        label = int(key) if isinstance(key, str) and key.isdecimal() else key  # As JSON has it.
        check_count("A label in class_names", label, least=0)
        check_label_limit(int(label))
        named[int(label)] = str(name)
    return named


def check_label_limit(label: int) -> None:
    if label >= MAX_CLASSES:
        raise InputError(
            f"The label {label} exceeds the limit of {MAX_CLASSES:,} classes. Labels are class "
            "indices from 0, not identifiers; correct it."
        )


def whole_number(text: str) -> int | None:
    if match := _SCIENTIFIC.fullmatch(text):
        decimals, exponent = match[2] or "", int(match[3])
        # With fewer decimals than the exponent, the number may have been rounded.
        is_exact = len(decimals) >= exponent and not decimals[exponent:].strip("0")
        return int(match[1] + decimals[:exponent]) if is_exact else None
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def stated_labels(names: Collection[str], known: Mapping[int, str]) -> dict[str, int] | None:
    """Each name's label, if `known` holds the names or they are numbers."""
    matches = find_names(names, known)
    numbers = {name: label for name in names if (label := whole_number(name)) is not None}
    agree = all(numbers.get(name) in labels for name, labels in matches.items())
    if len(numbers) == len(names) and agree:
        check_label_limit(max(numbers.values(), default=0))
        return numbers
    if not matches:
        return None
    if unknown := sorted(set(names) - set(matches)):
        raise InputError(
            f"class_names holds some of the classes, but not {listed(unknown)}. {_CURE}"
        )
    if unclear := [f"{name} {labels}" for name, labels in matches.items() if len(labels) > 1]:
        raise InputError(f"These classes each match several labels: {listed(unclear)}. {_CURE}")
    return {name: labels[0] for name, labels in matches.items()}


def sorted_labels(
    names: Collection[str], known: Mapping[int, str], trained: Collection[str] = ()
) -> dict[str, int]:
    """Labels in sorted order, unless there is a sign that the model counts otherwise.

    `trained` has the classes of the training split, if there is one.
    """
    order = sorted(names)
    are_wordnet = all(map(_WORDNET_ID.fullmatch, order))
    if numbers := list(filter(is_number, order)):
        odd = [name for name in order if whole_number(name) is None]
        raise InputError(
            f"Some classes are numbers ({listed(numbers)}), but these are not whole numbers from "
            f"0: {listed(odd)}. Correct them, or give class_names."
        )
    is_imagenet = are_wordnet and len(order) == IMAGENET_CLASSES
    can_sort = is_imagenet or all(map(_PLACEHOLDER_NAME.fullmatch, known.values()))
    if known and not (can_sort and sorted(known) == list(range(len(order)))):
        raise InputError(
            f"None of its {len(order)} classes ({listed(order)}) is among the {len(known)} "
            f"class_names, so their labels are unknown. {_CURE}"
        )
    if len(order) == 1:
        raise InputError(f"It has a single class, {order[0]}, whose label is unknown. {_CURE}")
    if trained and (extra := sorted(set(order) - set(trained))):
        raise InputError(f"The training split lacks the classes {listed(extra)}. {_CURE}")
    spellings = {name: _plain(name).rstrip(".\0") for name in order}
    spelling_counts = Counter(spellings.values())
    twins = [name for name in order if spelling_counts[spellings[name]] > 1]
    # Letters that differ only in case are classes of their own in sets of characters.
    if any(len(name) > 1 for name in twins):
        raise InputError(f"The classes {listed(twins)} are spelt alike. Merge them. {_CURE}")
    if are_wordnet and not is_imagenet and not known:
        warnings.warn(
            f"The {len(order)} WordNet IDs were numbered in sorted order, which is not the "
            f"numbering of a model with ImageNet's {IMAGENET_CLASSES:,} classes. {_CURE}",
            stacklevel=4,
        )
    return {name: label for label, name in enumerate(order)}


def map_labels(names: Mapping[int, str], known: Mapping[int, str]) -> dict[int, int] | None:
    """The label in `known` for each label of a source that lists all its classes in `names`.

    None if the labels stay: the lists have the same length and no conflict, and either share a
    name or cannot be compared.
    """
    matches = find_names(names.values(), known)
    is_anonymous = any(
        all(map(is_code, each.values()))
        for each in (names, known)
        for is_code in (_WORDNET_ID.fullmatch, _PLACEHOLDER_NAME.fullmatch, is_number)
    )
    is_consistent = names.keys() == known.keys() and not _find_conflicts(names, known)
    if is_consistent and (is_anonymous or any(matches.values())):
        return None
    if unmatched := [name for name in names.values() if len(matches.get(name, ())) != 1]:
        raise InputError(
            f"The labels of its {len(names)} classes differ from those of the {len(known)} "
            f"class_names, which have no single match for {listed(unmatched)}. Give class_names, "
            "with these names at the model's labels."
        )
    return {label: matches[name][0] for label, name in names.items()}


def check_names_agree(names: Mapping[int, str], known: Mapping[int, str], source: str) -> None:
    """Checks that no class has another label in `names` than in `known`, which is from `source`."""
    if conflicts := _find_conflicts(names, known):
        raise InputError(
            f"Its labels differ from those of {source}: {listed(conflicts)}. Correct the labels "
            "or the names."
        )


def _find_conflicts(names: Mapping[int, str], known: Mapping[int, str]) -> list[str]:
    matches = find_names(names.values(), known)

    def is_homonym(label: int, name: str) -> bool:
        """Lists of ImageNet's names differ in a few: "crane" may also stand for "crane bird"."""
        if len(known) < IMAGENET_CLASSES or label not in known:
            return False
        words, known_words = (set(_plain(each).split()) for each in (name, known[label]))
        return words <= known_words or known_words <= words or names.get(matches[name][0]) == name

    return [
        f"{name} is {label}, not {matches[name][0]}"
        for label, name in sorted(names.items())
        if name in matches and label not in matches[name] and not is_homonym(label, name)
    ]


def names_of(labels: Mapping[str, int], known: Mapping[int, str]) -> dict[int, str]:
    """The `class_names` of a data set."""
    own = {label: name for name, label in labels.items() if whole_number(name) != label}
    return dict(sorted((own | dict(known)).items()))


def find_names(names: Iterable[str], known: Mapping[int, str]) -> dict[str, list[int]]:
    """The labels that each name matches: exactly, else loosely, else as in "tench, Tinca tinca"."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    partial: dict[str, list[int]] = {}
    for label, name in known.items():
        exact.setdefault(name, []).append(label)
        loose.setdefault(_plain(name), []).append(label)
        for synonym in set(map(_plain, name.split(","))):
            partial.setdefault(synonym, []).append(label)
    found = {}
    for name in names:
        # A whole name may also be another class's synonym, as "cardigan" is in ImageNet.
        close = {*loose.get(_plain(name), ()), *partial.get(_plain(name), ())}
        if labels := exact.get(name) or sorted(close):
            found[name] = labels
    return found


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
