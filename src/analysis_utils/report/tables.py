"""DataFrames that display as a report's tables do: as text only, and as cards on a phone."""

import base64
import gzip
import json
from collections.abc import Callable
from typing import Any, ClassVar

import pandas as pd

from analysis_utils import markup, wording

MOST_ROWS = 200_000
_WITHOUT_SCRIPT = 10
_SHOWN: dict[str, Callable[..., str]] = {
    "text": str,
    "size": "{:,.0f}".format,
    "number": wording.number,
    "percent": wording.percent,
    "factor": "{:.2f}×".format,
}
"""The kinds of column in a `Lookup`. lookup.js shows them alike."""


class Table(pd.DataFrame):  # type: ignore[misc]
    """It holds every row, and displays the first few. What you derive from it is a plain frame."""

    _metadata: ClassVar = ["most_rows", "lead"]
    most_rows = 40
    lead = ""
    """A sentence to stand above it."""

    def html(self) -> str:
        return markup.inert((markup.paragraph(self.lead) if self.lead else "") + self._markup())

    def _markup(self) -> str:
        shown = self._shown()
        more = markup.paragraph(f"The first {len(shown)} of {len(self):,} rows.")
        return markup.table(shown) + (more if len(shown) < len(self) else "")

    def _shown(self) -> pd.DataFrame:
        return self.head(self.most_rows)

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        rows = [self.columns, *self._shown().itertuples(index=False)]
        lines = [" | ".join(map(markup.cell_text, cells)) for cells in rows]
        return "\n".join(filter(None, [self.lead, *lines]))


def table(rows: Any, most_rows: int = 40, lead: str = "") -> Table | None:
    """From anything that makes a DataFrame. None for no row, which a notebook shows as nothing."""
    found = Table(rows)
    found.most_rows, found.lead = most_rows, lead
    return found if len(found) else None


class Lookup(Table):
    """On an exported page, all its rows can be searched, sorted and downloaded."""

    _metadata: ClassVar = [*Table._metadata, "kinds", "example"]  # noqa: SLF001 (pandas' own name)

    def _kind(self, name: Any) -> str:
        """A column that the user added has none yet."""
        return self.kinds.get(name) or ("number" if self[name].dtype.kind == "f" else "text")

    def _shown(self) -> pd.DataFrame:
        first = self.head(_WITHOUT_SCRIPT)
        shown = {n: first[n].map(_SHOWN[self._kind(n)], na_action="ignore") for n in first}
        return pd.DataFrame(shown).astype(object).fillna("")

    def _markup(self) -> str:
        columns = [{"name": str(name), "kind": self._kind(name)} for name in self]
        rows = self.head(MOST_ROWS).to_json(orient="values", double_precision=9)
        about = json.dumps({"columns": columns, "example": self.example})
        data = packed(f'{about[:-1]}, "rows": {rows}}}')
        return f'<div data-lookup="{data}">{super()._markup()}</div>'


def lookup(rows: pd.DataFrame, kinds: dict[str, str], example: str) -> Lookup:
    """`kinds` has one of `_SHOWN` for each column. `example` is of something to search for."""
    found = Lookup(rows)
    found.kinds, found.example = kinds, example
    found.lead = f"Only the first {MOST_ROWS:,} can be searched." if len(rows) > MOST_ROWS else ""
    return found


def packed(text: str) -> str:
    """Small, and inert wherever it stands in a page."""
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 4, mtime=0)).decode()


def coefficients(fit: Any) -> Table | None:
    """statsmodels' own estimates. The levels of blocks and steps are many, and only controls."""
    low, high = fit.conf_int().T.to_numpy()
    numbers = {"coefficient": fit.params, "standard error": fit.bse, "95% from": low, "to": high}
    terms = pd.DataFrame(numbers).map(lambda value: wording.number(round(value, 9)))
    is_a_control = terms.index.str.match(r"C\((?:block|step)\)")
    lead = f"It was fitted to {wording.count(int(fit.nobs), 'row')}."
    if is_a_control.any():
        lead += f" {wording.count(is_a_control.sum(), 'level')} of its controls are not listed."
    return table(terms[~is_a_control].reset_index(names="term"), 24, lead)
