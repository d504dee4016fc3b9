"""The analysis of a trace, as `analyse` returns it."""

from typing import NoReturn

from analysis_utils.errors import InputError
from analysis_utils.gemm.report import job_findings
from analysis_utils.gemm.sizing.job import JobResults
from analysis_utils.report.analysis import Analysis
from analysis_utils.report.blocks import Story
from analysis_utils.runs import Finding
from analysis_utils.wording import count, duration, sentences


class JobAnalysis(JobResults, Analysis):
    def _describe(self) -> str:
        calls, ranks = count(len(self.run.table), "matmul call"), self.trace["files"]
        what = f"Traces of {ranks:,} ranks" if ranks > 1 else "A trace"
        if not self.is_measured:
            ran = f"{what} from the CPU or the meta device, with {calls}."
        else:
            device = self.trace["device"] or "an unnamed GPU"
            ran = f"{what} on {device}, with {calls} and {duration(self.gpu_seconds)} of kernels."
        steps = self.trace["steps"] // ranks
        over = ([count(steps, "step")] if steps > 1 else []) + (["all ranks"] if ranks > 1 else [])
        return sentences(
            ran,
            f"Times are totals over {' and '.join(over)}." if over else "",
            "A shape is (m × k) @ (k × n)." if len(self.shapes) else "",
        )

    def shapes_of(self, op: str | None = None) -> NoReturn:
        raise InputError(f"{self.run.name}: is a trace and no sweep. Open it in job_trace.ipynb.")

    def _conclude(self) -> list[Finding]:
        return job_findings.write(self)

    def story(self) -> Story:
        from analysis_utils.gemm.report import job_sections

        return job_sections.tell(self)
