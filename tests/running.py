"""A bundled notebook, run in the test's own process."""

import ast
from unittest.mock import patch

import matplotlib as mpl
import matplotlib.pyplot as plt
import nbformat
from IPython.display import display
from samples import ROOT


def run_cells(notebook, edit=lambda source: source, until=None, **parameters):
    """Up to a cell that holds `until`. What it displays is printed. Returns its names."""
    names = {"display": display}
    with mpl.rc_context(), patch.object(plt, "show", lambda: plt.close("all")):
        for cell in nbformat.read(ROOT / "notebooks" / notebook, as_version=4).cells:
            if cell.cell_type == "code":
                run_cell(edit(cell.source), names)
                names |= parameters if "parameters" in cell.metadata.get("tags", []) else {}
                if until and until in cell.source:
                    break
    return names


def run_cell(source, names):
    code = ast.parse(source)
    last = code.body.pop() if isinstance(code.body[-1], ast.Expr) else None
    exec(compile(code, "cell", "exec"), names)
    if last and (value := eval(ast.unparse(last), names)) is not None:
        display(value)
