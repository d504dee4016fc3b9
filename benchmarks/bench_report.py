"""Whole reports, against papermill and nbconvert on a notebook that only imports the stack."""

import tempfile
from pathlib import Path

import nbformat
from measuring import SHARED, header, python, row, side_by_side


def floor(folder):
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell("import pandas, seaborn, statsmodels")],
        metadata={
            "kernelspec": {"name": "analysis-utils", "display_name": "", "language": "python"}
        },
    )
    nbformat.write(notebook, folder / "imports.ipynb")
    execute = python("-m", "papermill", folder / "imports.ipynb", folder / "out.ipynb")
    convert = python("-m", "nbconvert", "--to", "html", folder / "out.ipynb")
    return lambda: (execute(), convert())


def main(folder):
    header("report on", "seconds", "ratio")
    for run in ["cutlass-sweep", *sorted(SHARED.glob("corpus/tables/*.parquet"))]:
        report = python("-m", "analysis_utils", "report", run, "-o", folder / "report.html")
        ours, theirs = side_by_side(report, floor(folder), rounds=3)
        row(f"`{Path(run).name}`", f"{ours:.1f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
