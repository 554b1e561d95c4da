"""From the cells of an `allowed_actions` column to masks."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from qtorch.logs.labels import LabelIndex


def _split_list(cell: Any, index: LabelIndex) -> list[Any]:
    """Return the items of a tuple, or of text such as `a|b`, `a;b`, `a, b`, `[0 2]` or `["a", "b"]`."""
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, tuple) else [cell]
    text = re.sub(
        r"np\.\w+\((.*?)\)", r"\1", cell[1:-1] if cell[0] + cell[-1] in ("[]", "()", "{}") else cell
    )
    for label in (cell, text):
        if index.find(label) is not None and not re.fullmatch(r"\d+,\d+", label):  # not a decimal comma
            return [label]
    quoted = [item for _, item in re.findall(r"""(?:^|[\s,])(["'])(.*?)\1(?=$|[\s,])""", text)]
    return quoted or list(map(str.strip, text.split(next((x for x in "|;," if x in text), None))))


def convert_to_masks(cells: Sequence[Any], actions: Sequence[Any]) -> np.ndarray:
    """Return [K, A] for K cells that list `actions`, or that all have a flag for each. None allows all."""
    index, flag_index = LabelIndex(actions), LabelIndex([0, 1])
    lists = {row: _split_list(cell, index) for row, cell in enumerate(cells) if cell is not None}
    flags = [list(map(flag_index.find, items)) for items in lists.values()]
    length = max(map(len, flags), default=0)
    # The flags of integer actions may include actions that were never logged.
    positions = list(range(length) if length == len(actions) else actions)
    are_flags = all(len(each) == length > 1 and None not in each for each in flags)
    is_list_of_0_and_1 = index.has_numbers() and all(list(map(str, x)) == ["0", "1"] for x in lists.values())
    masks = np.ones((len(cells), len(actions)), bool)
    if are_flags and not is_list_of_0_and_1 and all(type(x) is int and 0 <= x < length for x in positions):
        masks[list(lists)] = np.array(flags)[:, positions]
        return masks
    for row, items in lists.items():
        masks[row] = False
        masks[row, [x for x in map(index.find, items) if x is not None]] = True
    return masks
