"""A simulated training loop: a job's settings, and what the host does in each step."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from simulate_machine import COMPUTE_STREAM, COPY_STREAM, GPUS, NCCL_STREAM, START, Machine
from simulate_operations import HEAD_SIZE, Operations, tensor


@dataclass(frozen=True)
class Job:
    """With its defaults, a job has nothing to mend. Times are in microseconds."""

    seed: int
    gpu: str = "h100"
    steps: int = 3
    shapes: bool = True
    stack: bool = False
    step_events: bool = True  # a profiler with no schedule writes no ProfilerStep
    queue_depth: int = 1024
    slowness: float = 1.0  # of the host's operations

    layers: int = 3
    hidden: int = 2048
    tokens: int = 16384
    length: int = 1024
    vocabulary: int = 8192
    channels: int = 0  # if given, the model is convolutional
    dtype: str = "bfloat16"
    head_dtype: str | None = None
    fused_attention: bool = True
    chain: int = 0  # elementwise operations in place of each layer's activation
    chain_is_fused: bool = False
    channels_last: bool = True

    workers: int = 4
    load_us: float = 0  # for one batch, in one worker or in the loop's own process
    batch_bytes: int = 131072
    pinned: bool = True
    graphed: bool = False
    logs_loss: bool = False  # one .item() at the end of a step
    layer_log: float = 0  # Python's work after each layer, over the time of that layer's matmuls
    logged_norms: int = 0
    logs_wait: bool = True  # whether those three call .item()
    compiled: bool = False
    compile_us: float = 0
    recompiles: bool = False
    distributed: bool = False  # with all-reduces that the backward pass hides
    exposed_us: float = 0  # a last all-reduce, which nothing hides
    noise_us: dict[str, float] = field(default_factory=dict)  # in each step, by cause


class Loop:
    """Runs a job on a simulated machine."""

    def __init__(self, job):
        self.job, self.noise = job, job.noise_us
        options = job.queue_depth, job.slowness, job.shapes, job.stack
        self.machine = machine = Machine(GPUS[job.gpu], job.seed, *options)
        self.ops = Operations(machine, job.dtype)
        for step in range(job.steps):
            marked = machine.annotation(f"ProfilerStep#{step + 2}")
            with marked if job.step_events else nullcontext():
                self.load(step)
                with machine.frame("train.py(40): train_step"):
                    self.train(step)
        machine.synchronize()  # as the profiler does when it stops

    def trace(self):
        ranks = {"distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 8}}
        return (ranks if self.job.distributed else {}) | self.machine.trace()

    def load(self, step):
        job, machine = self.job, self.machine
        kind = "_MultiProcessingDataLoaderIter" if job.workers else "_SingleProcessDataLoaderIter"
        with (
            machine.frame("torch/utils/data/dataloader.py(703): __next__"),
            machine.annotation(f"enumerate(DataLoader)#{kind}.__next__"),
        ):
            if job.workers:  # they finish together, so one batch of each round is waited for
                ready_at = START + (step + job.workers - 1) // job.workers * job.load_us
                machine.now = max(machine.now, ready_at)
            else:
                machine.work(job.load_us)
            machine.work(70 + self.noise.get("data_loading", 0))
        batch = [tensor([job.batch_bytes // 4], "float32")]
        with machine.span("aten::to", inputs=batch), machine.span("aten::copy_", inputs=batch * 2):
            if job.pinned:
                machine.copy("HtoD (Pinned -> Device)", job.batch_bytes, COPY_STREAM)
            else:
                machine.copy("HtoD (Pageable -> Device)", job.batch_bytes)
        machine.stream_waits(COMPUTE_STREAM, COPY_STREAM)

    def train(self, step):
        job, machine, ops = self.job, self.machine, self.ops
        if job.compile_us and (step == 0 or job.recompiles):
            self.compile()
        with machine.graph() if job.graphed else nullcontext():
            for _ in range(int(self.noise.get("launching", 0) / 15)):
                ops.kernel_over("add", [64])
            region = machine.span(f"Torch-Compiled Region: 0/{step if job.recompiles else 0}")
            with region if job.compiled else nullcontext(), machine.frame("nn.Module: Model_0"):
                self.forward()
            ops.backward()
        if job.distributed:
            ops.all_reduce(15 + job.exposed_us + self.noise.get("communication", 0))
            machine.stream_waits(COMPUTE_STREAM, NCCL_STREAM)
        self.log_norms()
        with machine.annotation("Optimizer.step#AdamW.step"):
            weights = 9 * job.channels**2 if job.channels else 12 * job.hidden**2
            ops.kernel_over("_fused_adamw_", [job.layers * weights], passes=7)
        if job.logs_loss:
            with machine.frame("train.py(71): log_loss"):
                if job.logs_wait:
                    ops.item()
                machine.work(20 + self.noise.get("synchronizing", 0))

    def compile(self):
        """The category changed between releases of PyTorch."""
        machine, us = self.machine, self.job.compile_us
        category = ("cpu_op", "user_annotation")[self.job.seed % 2]
        with machine.span("_compile.compile_inner (dynamo_timed)", category):
            machine.work(0.2 * us)
            with machine.span("OutputGraph.call_user_compiler (dynamo_timed)", category):
                machine.work(0.8 * us)

    def forward(self):
        job, machine, ops = self.job, self.machine, self.ops
        for layer in range(job.layers):
            with machine.frame(f"nn.Module: Block_{layer}"):
                (self.convolutions if job.channels else self.block)(layer)
            if job.distributed and layer:
                bucket = partial(ops.all_reduce, job.hidden / 20)
                ops.on_backward("torch::autograd::AccumulateGrad", bucket)
            if job.layer_log:
                flops = 72 * job.tokens * job.hidden**2  # forward and backward
                with machine.frame("train.py(88): log_activations"):
                    if job.logs_wait:
                        ops.item()
                    machine.work(job.layer_log * machine.gpu.microseconds(0, flops))
        self.small_faults()
        if not job.channels:
            head = f"Linear_{4 * job.layers}"
            ops.linear(head, job.tokens, job.vocabulary, job.hidden, job.head_dtype)
            ops.elementwise("_log_softmax", [job.tokens, job.vocabulary])

    def block(self, layer):
        job, ops, hidden = self.job, self.ops, self.job.hidden
        batch, heads = max(job.tokens // job.length, 1), hidden // HEAD_SIZE
        tokens = batch * job.length
        names = [f"Linear_{4 * layer + i}" for i in range(4)]
        ops.elementwise("native_layer_norm", [tokens, hidden])
        ops.linear(names[0], tokens, 3 * hidden, hidden)
        if job.fused_attention:
            ops.fused_attention(batch, heads, job.length)
        else:
            ops.unfused_attention(batch * heads, job.length)
        ops.linear(names[1], tokens, hidden, hidden)
        ops.elementwise("add", [tokens, hidden])
        ops.elementwise("native_layer_norm", [tokens, hidden])
        ops.linear(names[2], tokens, 4 * hidden, hidden)
        if job.chain_is_fused or job.compiled:
            ops.elementwise("triton_poi_fused_add_mul_tanh_0", [tokens, 4 * hidden])
        elif job.chain:
            self.chain(job.chain, [tokens, 4 * hidden])
        else:
            ops.elementwise("gelu", [tokens, 4 * hidden])
        ops.linear(names[3], tokens, hidden, 4 * hidden)
        ops.elementwise("add", [tokens, hidden])

    def chain(self, length, sizes):
        for i in range(length):
            self.ops.elementwise(("mul", "add", "tanh")[i % 3], sizes)

    def convolutions(self, layer):
        job, images = self.job, self.job.tokens // 64
        for name in (f"Conv2d_{2 * layer}", f"Conv2d_{2 * layer + 1}"):
            self.ops.convolution(name, images, job.channels, 56, job.channels_last)
        self.ops.elementwise("relu", [images, job.channels, 56, 56])

    def small_faults(self):
        """Side branches, each sized to take about its noise's time, forward and backward."""
        ops, noise, gpu, hidden = self.ops, self.noise, self.ops.gpu, self.job.hidden
        branches = [("precision", "float32", "float32", 512), ("shape", "misaligned", None, 1001)]
        for number, (cause, kind, dtype, n) in enumerate(branches, 100):
            flops = noise.get(cause, 0) * gpu.tflops[kind] * 1e6
            if rows := int(flops / (6 * n * hidden)) // 64 * 64:
                ops.linear(f"Linear_{number}", rows, n, hidden, dtype)
        bytes_per_us = gpu.gb_per_s * 1e3
        if heads := int(noise.get("attention", 0) * bytes_per_us / (28 * 256**2)):
            ops.unfused_attention(heads, 256)
        if rows := int(noise.get("fusion", 0) * bytes_per_us / (56 * hidden)):
            self.chain(6, [rows, hidden])

    def log_norms(self):
        job = self.job
        if not job.logged_norms:
            return
        with self.machine.frame("train.py(95): log_gradient_norms"):
            for _ in range(job.logged_norms):
                self.ops.kernel_over("linalg_vector_norm", [job.hidden, job.hidden], passes=1)
                if job.logs_wait:
                    self.ops.item()
                self.machine.work(25)
