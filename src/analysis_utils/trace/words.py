"""What the findings on a trace share: the names of its parts, and how a time is stated."""

from dataclasses import dataclass, field

from analysis_utils.gemm import kernel_names
from analysis_utils.gemm.sizing.words import Whole
from analysis_utils.markup import WithCode
from analysis_utils.privacy import redact
from analysis_utils.runs import Finding
from analysis_utils.trace.clock import Place
from analysis_utils.trace.fixes import Fix
from analysis_utils.trace.results import TraceResults
from analysis_utils.wording import duration, listing, numbered

RECORDING = (
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], "
    "schedule=torch.profiler.schedule(wait=1, warmup=2, active=5, repeat=1), record_shapes=True, "
    "with_stack=True), and call its step() after each step"
)
PURPOSES = {
    kernel_names.LIBRARY_GEMM: "GEMM kernels without shapes",
    "custom matmul": "custom matmul kernels",
    "attention": "fused attention",
    "unfused attention": "the rest of unfused attention",
    "convolution": "convolutions",
    "communication": "communication",
    "other": "other kernels",
}
PARTS = {
    "matmul": "matmuls",
    "attention": "attention",
    "convolution": "convolutions",
    "communication": "communication",
    "other": "other kernels",
    "idle": "idle time",
}
CAUSES = {
    "data_loading": "data loading",
    "launching": "launching",
    "synchronizing": "synchronizing",
    "compiling": "compiling",
    "other": "other waits",
    "communication": "communication",
    "precision": "plain float32",
    "attention": "unfused attention",
    "fusion": "unfused kernels",
    "shape": "misaligned shapes",
}
_LONGEST_NAME = 70


@dataclass(frozen=True)
class Told:
    """A fix in words."""

    findings: list[Finding]
    change: str
    """What to do, in a sentence or two. A `WithCode` ends in a line that can be pasted."""
    places: list[str] = field(default_factory=list)
    further: list[str] = field(default_factory=list)
    """What else to do about it, after the changes of all fixes."""

    @property
    def code(self) -> str:
        return self.change.code if isinstance(self.change, WithCode) else ""


def fused_optimizer(place: Place) -> str:
    """For a mark such as "Optimizer.step#AdamW.step"."""
    name = place.what.removeprefix("Optimizer.step#").removesuffix(".step")
    if name in ("Adam", "AdamW", "SGD"):
        return f"torch.optim.{name}(model.parameters(), ..., fused=True)"
    return "optimizer.step = torch.compile(optimizer.step)"


def whole_of(job: TraceResults) -> Whole:
    if job.clock and (job.is_measured or not job.is_predicted):
        return Whole(job.clock.seconds, "the wall clock", is_measured=True)
    if job.is_measured:  # a table from an early release
        return Whole(job.gpu_seconds, "all GPU time", is_measured=True)
    if job.clock:
        return Whole(job.clock.seconds, "the step")
    return Whole(job.matmul_seconds, "the matmul time")


def in_a_step(job: TraceResults, fix: Fix) -> str:
    """For a cause within the steady steps, if there are several."""
    clock = job.clock
    if not clock or not clock.steady_step or clock.totals["steps"] < 2:
        return ""
    steps, seconds = clock.totals["steady_steps"] // job.trace["files"], clock.by_step(fix.cause)
    showing = [step for step, own in seconds.items() if own >= max(seconds.values()) / 10]
    is_rare = 2 * len(showing) <= steps and sum(seconds.values()) > fix.seconds / 2
    if fix.cause == "other":  # the same gap counts as synchronizing in the steps that follow a sync
        is_rare &= sum(clock.by_step("synchronizing").values()) < fix.seconds
    if is_rare and len(showing) == 1:
        return f"Nearly all of that lies in step {showing[0]}, so it may be rare."
    own = duration(fix.seconds / clock.totals["steady_steps"])
    step = f"{'a steady step' if clock.warm_up else 'a step'} of {duration(clock.steady_step)}"
    if is_rare:
        return f"It comes in {numbered('step', showing, 4)}. On average, that is {own} in {step}."
    return f"That is {own} in {step}."


def place_text(place: Place) -> str:
    """As in "aten::item, called from train.py(12): log"."""
    what, where = _tail(place.what), _tail(place.where)
    return f"{what}, called from {where}" if what and where else what or where


def places_text(places: list[Place], seconds: float) -> str:
    """Those that hold a tenth of these seconds or more, each with its time."""
    named = [p for p in places if place_text(p) and p.seconds >= seconds / 10][:3]
    if len(named) == 1 and named[0].seconds >= 0.9 * seconds:
        return place_text(named[0])
    texts = [f"{place_text(place)} ({duration(place.seconds)})" for place in named]
    return "; ".join(texts) if any("," in text for text in texts) else listing(texts)


def _tail(name: str) -> str:
    """A path says most at its end."""
    name = redact(name)
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
