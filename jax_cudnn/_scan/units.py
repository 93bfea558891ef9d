"""Spells in CUDA what differs between units: as a formula where there is one, or else as a table."""

import numpy as np


class Units:
    """Gives expressions, and collects the `tables` and `declarations` that they need. `count` includes padding."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.tables: list[str] = []
        self._names: dict[str | bytes, str] = {}
        self.declarations: list[str] = []

    def number(self, values: np.ndarray) -> str:
        """Where `values` is -1, this gives a number from their range, so it is always safe as an index."""
        units = np.flatnonzero(values >= 0)
        first, last, start = units[0], units[-1], values[units[0]]
        stride = (values[last] - start) // max(last - first, 1)
        if not np.array_equal(values[units], start + stride * (units - first)):
            return f"({self._table(np.where(values >= 0, values - start, 0))} + {start})"
        if stride == 0:
            return str(start)
        is_all = (first, last) == (0, len(values) - 1)
        unit = "item.last_real_unit" if is_all else self._named("int", f"min(max(item.unit, {first}), {last})")
        return f"({stride} * {unit} + {start - stride * first})"

    def flag(self, mask: np.ndarray) -> str:
        """False in the units past the mask's end."""
        if not (units := np.flatnonzero(mask)).size:
            return "false"
        if len(units) == self.count:
            return "true"
        inside = f"item.unit >= {units[0]} && item.unit <= {units[-1]}"
        is_range = len(units) == units[-1] - units[0] + 1
        return self._named("bool", inside if is_range else f"{inside} && {self._table(mask.astype(int))}")

    def _table(self, values: np.ndarray) -> str:
        if (key := values.tobytes()) not in self._names:
            self._names[key] = f"kTable{len(self.tables)}"
            self.tables.append(f"__device__ const int {self._names[key]}[] = {{{', '.join(map(str, values))}}};")
        return self._named("int", f"{self._names[key]}[item.last_real_unit]")

    def _named(self, ctype: str, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"u{len(self.declarations)}"
            self.declarations.append(f"const {ctype} {self._names[expression]} = {expression};")
        return self._names[expression]
