"""The fixes for time in which the GPU waits: for the host, or for other ranks."""

from dataclasses import replace

from analysis_utils.markup import WithCode
from analysis_utils.runs import Finding
from analysis_utils.trace.clock import Clock, Place
from analysis_utils.trace.fixes import OTHER_WAITS, Fix, compiles_again, late_rank, work_after_syncs
from analysis_utils.trace.host import COPYING, TO_THE_HOST
from analysis_utils.trace.results import TraceResults
from analysis_utils.trace.words import (
    CAUSES,
    Told,
    fused_optimizer,
    in_a_step,
    place_text,
    places_text,
    whole_of,
)
from analysis_utils.wording import count, duration, listing, numbered, sentences

_TIME_ONE_STEP = (
    "torch.cuda.synchronize(); start = time.perf_counter(); train_one_step(); "
    "torch.cuda.synchronize(); print(time.perf_counter() - start)"
)
_SHORT_KERNEL, _HANDING_OVER = 2e-4, 3e-3
"""In seconds."""
_READING = ("aten::item", "aten::_local_scalar_dense")
_ALLOCATOR = (
    "Do not call empty_cache() in the loop, and let the allocator grow its blocks",
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
)


def _told(
    fix: Fix, title: str, evidence: list[str], change: str, code: str, places: list[Place]
) -> Told:
    change = WithCode.of(change, code)
    numbers = {"seconds": fix.seconds, "saving": fix.saving, "low": fix.low, "high": fix.high}
    finding = Finding(fix.cause, title, sentences(*evidence), numbers, change=change)
    return Told([finding], change, [text for p in places if (text := place_text(p))])


def _saves(fix: Fix, subject: str) -> str:
    return (
        f"{subject} saves about {duration(fix.saving)} ({duration(fix.low)} to "
        f"{duration(fix.high)})."
    )


def data_loading(job: TraceResults, clock: Clock, fix: Fix) -> Told:
    share, waits = whole_of(job).share(fix.seconds), clock.reasons["loading"]
    copying = clock.reasons["copying"] + clock.totals["pageable"]
    places, copies = clock.places("data_loading"), clock.places("copying")
    title = f"The GPU waits {share} for data"
    if not job.is_measured:
        title = f"Data loading takes {share}"
    doing = "It is idle" if job.is_measured else "The model waits"
    if (late := late_rank(job)) and late.cause == fix.cause:
        title = f"Data loading on rank {late.rank} costs {share}"
    evidence = [
        in_a_step(job, fix),
        f"{doing} for {duration(waits)} in {places_text(places, waits)}."
        if waits >= fix.seconds / 10 and places_text(places, waits)
        else "",
        f"Copies from pageable memory hold it up for {duration(copying)}"
        + (f", in {place_text(copies[0])}." if copies else ".")
        if copying >= fix.seconds / 10
        else "",
        _saves(fix, "A loader that keeps up" if waits > copying else "Pinned memory"),
    ]
    if copying >= waits:
        change = "Pin the batches with DataLoader(..., pin_memory=True), and copy without waiting"
        code = "batch = batch.to(device, non_blocking=True)"
        if not clock.totals["fetches"]:
            change = (
                "If these are offloaded weights or constants, keep them on the GPU. If they are "
                "batches, pin them and copy without waiting"
            )
            code = "batch = batch.pin_memory().to(device, non_blocking=True)"
        return _told(fix, title, evidence, change, code, copies)
    name, options = places[0].what, "pin_memory=True, persistent_workers=True"
    change = "Load in worker processes, among which an IterableDataset must split its samples"
    code = f"DataLoader(..., num_workers=8, {options})"
    if "MultiProcessing" in name and waits < _HANDING_OVER * clock.totals["fetches"]:
        change = "The workers may keep up, but handing a batch over takes time. Let a thread do it"
        code = "DataLoader(..., pin_memory=True)"
    elif "MultiProcessing" in name:
        change = (
            "The workers fall behind, or start anew in each epoch. Make a sample cheaper to load, "
            "or use more workers and keep them"
        )
        code = f"DataLoader(..., num_workers=2 * workers, prefetch_factor=4, {options})"
    elif "dali" in name:
        change, code = "Give the DALI pipeline more num_threads, and a deeper prefetch queue", ""
    elif "dataloader.py" in name and name.endswith(("__iter__", "_shutdown_workers")):
        change, code = "Keep the workers from one epoch to the next", f"DataLoader(..., {options})"
    return _told(fix, title, evidence, change, code, places)


def launching(job: TraceResults, clock: Clock, fix: Fix) -> Told:
    totals, places = clock.totals, clock.places("launching")
    gaps, kernel = totals["short_gaps"], totals["kernel_seconds"] / max(totals["kernels"], 1)
    between = "between short kernels" if kernel < _SHORT_KERNEL else "in short gaps between kernels"
    title = f"The GPU is idle for {whole_of(job).share(fix.seconds)} {between}"
    steps = totals["steady_steps"] or 1
    unit = "a step" if totals["steady_steps"] else "the recorded work"
    where = places_text(places, fix.seconds)
    evidence = [
        "The host is launching them too slowly."
        if clock.reasons["launching"] > fix.seconds / 2
        else "Launching takes a moment for each, even when it is queued.",
        f"There are {count(gaps, 'gap')} of {duration(fix.seconds / gaps)} on average, between "
        f"kernels of {duration(kernel)}.",
        f"Gaps lie in {where}." if where else "",
        "This is an upper bound, since the profiler slows the host"
        + (", most of all with with_stack=True." if job.trace.get("has_stack") else "."),
        f"If {unit} takes {duration((clock.steady - fix.seconds) / steps)} without the profiler, "
        f"there is nothing to gain; here it takes {duration(clock.steady / steps)}.",
    ]
    change = "If the gaps are real, use a larger batch, or CUDA graphs"
    code = 'model = torch.compile(model, mode="reduce-overhead")'
    if places and places[0].what.startswith("Optimizer") and places[0].seconds > fix.seconds / 2:
        change, code = "If the gaps are real, use a fused optimizer", fused_optimizer(places[0])
    elif totals["replayed"] > totals["kernels"] / 2:
        change = "Most kernels run in CUDA graphs already. Capture the rest, or use a larger batch"
        code = ""
    told = _told(fix, title, evidence, change, code, places)
    timing = WithCode.of("To see whether the gaps are real, time one step", _TIME_ONE_STEP)
    return replace(told, further=[timing])


def synchronizing(job: TraceResults, clock: Clock, fix: Fix) -> Told:
    places = clock.places("synchronizing")
    first, calls = places[0], count(clock.totals["syncs"], "call")
    title = f"Synchronizing leaves the GPU idle for {whole_of(job).share(fix.seconds)}"
    after = work_after_syncs(clock)
    meanwhile = places_text(after, fix.seconds)
    evidence = [
        in_a_step(job, fix),
        f"In {calls}, the host waits for the GPU, which then has nothing queued. That is in "
        f"{places_text(places, fix.seconds) or place_text(first)}.",
        f"The host then runs {meanwhile}." if meanwhile else "",
        "" if job.trace.get("has_stack") else "with_stack=True would name the calling function.",
        _saves(
            fix, "If that does not need the GPU's result, not waiting" if after else "Not waiting"
        ),
    ]
    change = "Take those calls out of the loop. This warns at each of them"
    code = 'torch.cuda.set_sync_debug_mode("warn")'
    if first.what.endswith("Free"):
        change, code = _ALLOCATOR
    elif after:
        change = f"Shorten {_own_code(after[0])}, or run it beside the GPU's work, without waiting"
        code, places = "", [*after, *places]
    elif first.what.endswith(TO_THE_HOST):
        change, code = "Keep that tensor on the GPU, or copy it only after the loop", ""
    elif first.what in _READING and clock.totals["backward_nodes"]:
        change = "Keep such numbers on the GPU, and read them only every hundred steps"
        code = "total_loss += loss.detach()"
    elif first.what in COPYING:
        change = "Take the copy out of the loop, or copy with pinned memory and without waiting"
        code = "tensor.to(device, non_blocking=True)"
    elif first.what.endswith("DeviceSynchronize"):
        change, code = "Take torch.cuda.synchronize() out of the loop", ""
    return _told(fix, title, evidence, change, code, places)


def compiling(job: TraceResults, clock: Clock, fix: Fix) -> Told:
    steps, share = clock.account["compiling"], whole_of(job).share(fix.seconds)
    when = f" in {numbered('step', steps, 4)}" if steps else ""
    fixing = "torch._logging.set_logs(recompiles=True)"
    if compiles_again(clock):
        title = f"Compiling again and again takes {share}"
        evidence = [f"It happens{when}.", _saves(fix, "Compiling only once")]
        change = (
            "Pad the inputs to a few fixed shapes, or compile with dynamic=True. This logs why "
            "each new compile is needed"
        )
        return _told(fix, title, evidence, change, fixing, [])
    title = f"Compiling takes {share}"
    if steps and set(steps) <= set(clock.warm_up):
        evidence = [
            f"It happens only{when}, so it is the warm-up, and costs a long job little.",
            f"A steady step takes {duration(clock.steady_step or 0)}.",
        ]
        change = "Warm up before the recording starts"
        warm_up = max(steps) - min(steps) + 3
        code = f"torch.profiler.schedule(wait=1, warmup={warm_up}, active=5, repeat=1)"
        return _told(fix, title, evidence, change, code, [])
    evidence = [f"It happens{when}." if when else "", "This trace cannot tell whether it recurs."]
    change = "Warm up first, and record more steps. This logs each new compile, with its reason"
    return _told(fix, title, evidence, change, fixing, [])


def other(job: TraceResults, clock: Clock, fix: Fix) -> Told:
    reasons, places = clock.reasons, clock.places("other")
    share, where = whole_of(job).share(fix.seconds), places_text(places, fix.seconds)
    largest = max(OTHER_WAITS, key=lambda reason: reasons[reason])
    title = f"The GPU is idle for {share} in long gaps"
    if largest == "allocating":
        title = f"The GPU is idle for {share} while memory is allocated and freed"
    if not job.is_measured:
        title = f"Code outside PyTorch's operations takes {share}"
    if largest == "saving":
        title = f"Saving checkpoints holds the job up for {share}"
    of_the_host = f"In {count(clock.totals['long_gaps'], 'gap')}, the host runs other code"
    parts = {
        "host": f"{of_the_host} for {duration(reasons['host'])}"
        + (f": {where}." if where else "."),
        "saving": f"Saving takes {duration(reasons['saving'])}"
        + (f", in {where}." if where and largest == "saving" else "."),
        "allocating": f"The allocator takes {duration(reasons['allocating'])}"
        + (f", in {where}." if where and largest == "allocating" else "."),
        "queued": f"For {duration(reasons['queued'])}, a kernel is queued and does not start. "
        "Another process may share the GPU, or the trace may lack some kernels.",
        "other_gpu": f"For {duration(reasons['other_gpu'])}, another GPU of this process works.",
    }
    evidence = [text for reason, text in parts.items() if reasons[reason] >= fix.seconds / 10]
    change, code = {
        "host": _less_host_work(job, places[0] if where else None),
        "saving": (
            "Save less often, or in the background",
            "torch.distributed.checkpoint.async_save(state, checkpoint_id=path)",
        ),
        "allocating": _ALLOCATOR,
        "queued": ("See what else runs on the GPU", "nvidia-smi pmon -c 10"),
        "other_gpu": ("Give each GPU a process of its own, as FSDP and pipelines do", ""),
    }[largest]
    return _told(fix, title, [in_a_step(job, fix), *evidence], change, code, places)


def _less_host_work(job: TraceResults, place: Place | None) -> tuple[str, str]:
    if place is None or not place_text(place):
        if job.trace.get("has_stack"):
            return "Mark the parts of the loop", 'with torch.profiler.record_function("logging"):'
        return "See which code that is", "torch.profiler.profile(..., with_stack=True)"
    if place.what in ("Python GC", "<built-in function collect>"):
        return "Collect garbage by hand, every few hundred steps", "gc.disable()"
    if place.what.startswith("aten::") and job.is_measured:
        return (
            f"See why {place_text(place)} takes so long on the host. It may work on tensors on the "
            "CPU, or meet a shape for the first time",
            "",
        )
    if place.what == "<built-in method acquire>":
        return "The loop waits for another thread, such as one that loads data. Speed that up", ""
    return f"Shorten {_own_code(place)}, run it less often, or move it to the background", ""


def _own_code(place: Place) -> str:
    """Nobody can shorten a built-in function."""
    is_built_in = place.what.startswith("<built-in") and place.where
    return place_text(place._replace(what="") if is_built_in else place)


def communication(job: TraceResults, clock: Clock, fix: Fix) -> Told:
    """With a trace from each rank, the findings on the ranks say why they wait."""
    title = f"Communication that nothing hides takes {whole_of(job).share(fix.seconds)}"
    kernels = job.other_kernels[job.other_kernels.purpose == "communication"].kernel.head(2)
    places = [Place(name, "", 0) for name in kernels]
    evidence = [in_a_step(job, fix)]
    evidence += [f"It runs in {listing(map(place_text, places))}."] if places else []
    change, code = _overlap("".join(kernels[:1]), bool(clock.totals["backward_nodes"]))
    if kernels.empty and job.is_measured:
        change, code = "Gloo copies through the host. Use NCCL", 'dist.init_process_group("nccl")'
    if job.ranks and (whole := (each := job.ranks.by_rank).wait.sum() + each.transfer.sum()):
        waiting = fix.seconds * each.wait.sum() / whole
        evidence += [
            f"Of that, {duration(waiting)} is waiting for another rank, and "
            f"{duration(fix.seconds - waiting)} is transfer.",
            _own_cause(job),
        ]
        if waiting > fix.seconds / 2:
            change, code = "Even out the ranks' work, since each call waits for the last rank", ""
    else:
        evidence.append("One trace cannot tell the transfer from waiting for a slower rank.")
    return _told(fix, title, evidence, change, code, places)


def _overlap(kernels: str, is_training: bool) -> tuple[str, str]:
    name = kernels.lower().replace("_", "")
    if "dispatch" in name or "combine" in name or "sendrecv" in name or "alltoall" in name:
        change = "Overlap the exchange with other work, such as another micro-batch's"
        return change, "work = dist.all_to_all_single(received, sent, async_op=True)"
    if not is_training:
        return "Split the model over fewer GPUs, or overlap the calls with other work", ""
    if "allgather" in name or "reducescatter" in name:
        change = "Gather the next layer's weights earlier, or use a larger batch. In FSDP2"
        return change, "layer.set_modules_to_forward_prefetch([next_layer])"
    if "sumf32" in name or "sumfloat" in name:
        change = (
            "Overlap it with other work, or send less. If DDP accumulates gradients, run all "
            "micro-batches but the last under model.no_sync(). This halves its float32 gradients"
        )
        return change, "model.register_comm_hook(None, default_hooks.bf16_compress_hook)"
    change = (
        "Overlap it with other work, or do more work for each call. If DDP accumulates gradients, "
        "run all micro-batches but the last like this"
    )
    return change, "with model.no_sync():"


def _own_cause(job: TraceResults) -> str:
    if not (late := late_rank(job)):
        return ""
    return (
        f"Rank {late.rank} is waited for most, and its own cause is {CAUSES[late.cause]}: "
        f"{duration(late.seconds)}, against {duration(late.usual)} on the others."
    )
