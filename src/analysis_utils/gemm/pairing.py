"""Two sweeps in common terms, so that a comparison pairs like with like."""

from dataclasses import replace

import pandas as pd

from analysis_utils.all_clear import Unjudged
from analysis_utils.gemm.report.gaps import outrun_kernels
from analysis_utils.gemm.shapes import element_bytes
from analysis_utils.gemm.sweeps import labels, rows_with_rivals
from analysis_utils.runs import Run


def split_alike(old: Run, new: Run) -> list[Run]:
    """Both runs, with their operations split wherever either needs it. Empty if neither does."""
    tables = [old.table, new.table]
    plain = [labels(table, "op", "gemm") for table in tables]
    ops = [_like(plain[i], labels(tables[i], "setting"), plain[1 - i]) for i in (0, 1)]
    # The fastest kernel does not stand for rivals among which no library chooses.
    kernels = [labels(table, "kernel") for table in tables]
    # Nor may one run alone make a series of each kernel.
    is_split = [set(labels(rows_with_rivals(t), "op")) != set(labels(t, "op")) for t in tables]
    has_rivals = any(map(outrun_kernels, tables)) or is_split[0] != is_split[1]
    if has_rivals and (set(kernels[0]) & set(kernels[1])) - {""}:
        ops = [(op + " " + kernel).str.strip() for op, kernel in zip(ops, kernels, strict=True)]
    if all(map(pd.Series.equals, ops, plain)):
        return []
    return [
        replace(run, table=run.table.assign(op=op.to_numpy()))
        for run, op in zip((old, new), ops, strict=True)
    ]


def _like(ops: pd.Series, settings: pd.Series, others: pd.Series) -> pd.Series:
    """The reader splits by an unknown column only in a file where that changes the speed."""
    split = ops + settings
    return split.where(ops.isin(ops[split.isin(others)]), ops)


def other_setups(old: Run, new: Run) -> list[Unjudged]:
    """Where each run has one data type or layout, rows are paired even if it is not the same."""
    found = []
    for column, what in (("dtype", "data type"), ("layout", "layout"), ("contiguous", "layout")):
        (before, *more), (after, *rest) = (labels(run.table, column).unique() for run in (old, new))
        if more or rest or not before or not after or _is_the_same(column, before, after):
            continue
        why = f"The baseline has {before} and the run has {after}, which could hide a regression."
        remedy = f"Time both with the same {what}."
        found.append(Unjudged(f"any change but that of the {what}", why, remedy, share=1))
    return found[:1]


def _is_the_same(column: str, before: str, after: str) -> bool:
    """A type has many spellings, such as half and fp16. Those of one width run alike, but tf32."""
    if column == "dtype" and element_bytes(before):
        is_as_wide = element_bytes(before) == element_bytes(after)
        return is_as_wide and ("tf32" in before.lower()) == ("tf32" in after.lower())
    return before.lower() == after.lower()
