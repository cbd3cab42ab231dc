"""Which column of a label table has which role. An ambiguous choice is an error."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from advjax.core.errors import InputError
from advjax.data.labelling import is_number, whole_number
from advjax.data.picture import has_image_suffix


def bare_heading(heading: str) -> str:
    return re.sub(r"[ -/:-@_\s]", "", heading.casefold())


def _parse_headings(text: str) -> tuple[str, ...]:
    return tuple(map(bare_heading, text.split()))


_NUMBERS = _parse_headings(
    "label_id label_index label_idx class_id class_index class_idx category_id"
)
_NAMES = _parse_headings("label_name class_name category_name")
# By priority. Letter case, spaces and punctuation do not count.
_HEADINGS = {
    "file": _parse_headings(
        "file filename filepath path image_path img_path image_file image_filename image "
        "image_name img img_name fname image_id img_id id name"
    ),
    "label": (
        *_parse_headings("true_label true_class label labels"),
        *_NUMBERS,
        *_parse_headings("class class_label category ground_truth y"),
        *_NAMES,
        "target",
    ),
    "number": _NUMBERS,
    "label_name": _NAMES,
    "target": _parse_headings("target target_class target_label target_id target_name"),
    "target_name": _parse_headings("target_name target_class_name target_label_name"),
    "split": _parse_headings("split subset set partition"),
}
ROLE_HEADINGS = frozenset(heading for headings in _HEADINGS.values() for heading in headings)
# The only headings that can compete with these; any other column is then metadata.
_COMPETITORS = {
    "file": (),
    "split": (),
    "truelabel": ("trueclass", "groundtruth"),
    "trueclass": ("groundtruth",),
    "label": ("labels", "groundtruth"),
}
_DUPLICATE_NAME_FRACTION = 0.01  # ImageNet has two classes named "crane".

Columns = Mapping[str, Sequence[str]]


def is_header(cells: Sequence[str]) -> bool:
    headings = set(map(bare_heading, cells))
    return not any(headings.isdisjoint(_HEADINGS[role]) for role in ("file", "label"))


def assign_roles(header: Sequence[str], columns: Columns) -> dict[str, str]:
    """The bare heading for each role, given the cells of each column in `ROLE_HEADINGS`."""
    headings = list(map(bare_heading, header))
    titles = dict(zip(headings, header, strict=True))
    if "x" in headings:  # Then y is a coordinate.
        columns = {heading: cells for heading, cells in columns.items() if heading != "y"}
    roles: dict[str, str] = {}
    for role in _HEADINGS:
        candidates = _find_candidates(role, roles, columns)
        if not candidates:
            continue
        roles[role] = heading = candidates[0]
        if headings.count(heading) > 1:
            raise InputError(f"Two columns are named {titles[heading]!r}; rename one.")
        for other in candidates[1:]:
            if _is_ambiguous(role, heading, other, columns):
                raise _make_ambiguity_error(role, titles[heading], titles[other])
    if "label" not in roles:
        raise InputError(
            f"The columns {titles['x']!r} and {titles['y']!r} look like coordinates, and no other "
            'holds labels. Name the column of labels "label".'
        )
    if "number" in roles and not _is_numeric(columns[roles["label"]]):
        names, numbers = roles["label"], roles["number"]
        if not _are_equivalent(columns[names], columns[numbers]):
            raise _make_ambiguity_error("label", titles[names], titles[numbers])
        roles |= {"label": numbers, "label_name": names}
    roles.pop("number", None)
    return roles


def _find_candidates(role: str, roles: Mapping[str, str], columns: Columns) -> list[str]:
    headings = _HEADINGS[role]
    if role == "label_name" and roles.get("label") == "target":
        headings += ("targetname",)
    if role == "number" and "label" in roles and _is_numeric(columns[roles["label"]]):
        return []
    return [each for each in headings if each in columns and each not in roles.values()]


def _is_ambiguous(role: str, heading: str, other: str, columns: Columns) -> bool:
    """Whether the column `other` could have this role too, with another result than `heading`."""
    cells, other_cells = columns[heading], columns[other]
    if role in ("label_name", "target_name") or other not in _COMPETITORS.get(heading, (other,)):
        return False
    if role == "file":
        return all(map(has_image_suffix, other_cells)) and any(
            _get_stem(name) != _get_stem(other_name)
            for name, other_name in zip(cells, other_cells, strict=True)
        )
    # Beside an explicit label, these hold its name and the target class.
    if other in (*_NAMES, "targetname") and heading not in ("y", *_NAMES):
        return False
    if other == "target" and heading not in ("y", "category"):
        return False
    return not _are_equivalent(cells, other_cells)


def _are_equivalent(cells: Sequence[str], other_cells: Sequence[str]) -> bool:
    """Whether two columns hold equal numbers, or else divide the rows into the same classes."""
    pairs = {pair for pair in zip(cells, other_cells, strict=True) if all(pair)}
    values, other_values = ({pair[index] for pair in pairs} for index in (0, 1))
    if all(map(is_number, values | other_values)):
        return all(whole_number(first) == whole_number(second) for first, second in pairs)
    return len(pairs) <= (1 + _DUPLICATE_NAME_FRACTION) * min(len(values), len(other_values))


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(map(is_number, filter(None, set(cells))))


def _get_stem(file_name: str) -> str:
    name = PureWindowsPath(file_name.casefold()).name  # It splits at either kind of slash.
    return (name.rpartition(".")[0] if has_image_suffix(name) else name).lstrip("0")


def _make_ambiguity_error(role: str, title: str, other_title: str) -> InputError:
    role = "label" if role == "number" else role
    return InputError(
        f"The columns {title!r} and {other_title!r} differ, and either could be the {role}. Name "
        f'the right one "{role}", and rename or remove the other if it has no role.'
    )
