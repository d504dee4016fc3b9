"""Simulated PyTorch operations: the events and kernels of each, forward and backward."""

import math
from functools import partial

from simulate_machine import BACKWARD_THREAD, COMPUTE_STREAM, MAIN_THREAD, NCCL_STREAM

TYPE_NAMES = {"bfloat16": "c10::BFloat16", "float32": "float"}
WIDTHS = {"bfloat16": 2, "float32": 4}
HEAD_SIZE = 64
ALL_REDUCE_GB_PER_S = 20

ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}>(int)"
KERNELS = {
    "add": ELEMENTWISE.format("CUDAFunctor_add<c10::BFloat16>"),
    "mul": ELEMENTWISE.format("BinaryFunctor<at::native::binary_internal::MulFunctor<float> >"),
    "tanh": ELEMENTWISE.format("tanh_kernel_cuda(at::TensorIteratorBase&)"),
    "gelu": ELEMENTWISE.format("GeluCUDAKernelImpl(at::TensorIteratorBase&)"),
    "gelu_backward": ELEMENTWISE.format("GeluBackwardCUDAKernelImpl(at::TensorIteratorBase&)"),
    "relu": ELEMENTWISE.format("launch_clamp_scalar(at::TensorIteratorBase&)"),
    "threshold_backward": ELEMENTWISE.format("threshold_kernel_impl<c10::BFloat16>"),
    "native_layer_norm": "void at::native::vectorized_layer_norm_kernel<c10::BFloat16, float>(int)",
    "native_layer_norm_backward": "void at::native::layer_norm_grad_input_kernel<float>(int)",
    "_softmax": "void (anonymous namespace)::softmax_warp_forward<float, 10, false, false>(int)",
    "_softmax_backward_data": "void (anonymous namespace)::softmax_warp_backward<float, 10>(int)",
    "_log_softmax": "void at::native::cunn_SoftMaxForward<8, LogSoftMaxForwardEpilogue>(int)",
    "_log_softmax_backward_data": "void at::native::cunn_SoftMaxBackward<8, LogSoftMax>(int)",
    "linalg_vector_norm": "void at::native::reduce_kernel<512, 1, at::native::NormTwoOps>(int)",
    "_fused_adamw_": "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>(int)",
}
BACKWARD = {  # the node of autograd, and the operation that it runs
    "mul": ("MulBackward0", "mul"),
    "tanh": ("TanhBackward0", "mul"),
    "gelu": ("GeluBackward0", "gelu_backward"),
    "relu": ("ReluBackward0", "threshold_backward"),
    "native_layer_norm": ("NativeLayerNormBackward0", "native_layer_norm_backward"),
    "_softmax": ("SoftmaxBackward0", "_softmax_backward_data"),
    "_log_softmax": ("LogSoftmaxBackward0", "_log_softmax_backward_data"),
}
TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16, float>(int)"
TO_NCHW = "void cudnn::engines_precompiled::nhwcToNchwKernel<__nv_bfloat16, float>(int)"
ALL_REDUCE = "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)"


def tensor(sizes, dtype="bfloat16", transposed=False):
    strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    if transposed:
        strides[-2:] = [1, sizes[-2]]
    return list(sizes), strides, TYPE_NAMES[dtype]


def gemm_kernel(gpu, kind, layout):
    if kind == "misaligned":
        name = f"cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_{layout}_align1"
        return f"void cutlass::Kernel2<{name}>({name}::Params)"
    if kind == "float32" and gpu.major == 8:
        return f"ampere_sgemm_128x128_{layout}"
    if kind == "float32":
        tile = "tilesize128x128x8_stage3_warpsize2x2x1"
        return f"sm80_xmma_gemm_f32f32_f32f32_f32_{layout}_n_{tile}_ffma_aligna4_alignc4"
    if gpu.major == 8:
        return f"ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_{layout}"
    return f"sm90_xmma_gemm_bf16bf16_bf16f32_f32_{layout}_n_tilesize128x128x64_warpgroupsize1x1x1"


class Operations:
    """Runs forward operations on a machine, and keeps a tape of their backward passes."""

    def __init__(self, machine, dtype):
        self.machine, self.gpu, self.dtype = machine, machine.gpu, dtype
        self.tape = []

    def on_backward(self, node, *jobs):
        self.tape.append((node, jobs, self.machine.sequence))
        self.machine.sequence += 1

    def backward(self):
        machine = self.machine
        with machine.frame("torch/_tensor.py(592): backward"):
            machine.thread, following = BACKWARD_THREAD, machine.sequence
            while self.tape:
                node, jobs, machine.sequence = self.tape.pop()
                evaluating = f"autograd::engine::evaluate_function: {node}"
                with machine.span(evaluating), machine.span(node):
                    for job in jobs:
                        job()
            machine.thread, machine.sequence = MAIN_THREAD, following

    def kernel_over(self, op, sizes, passes=2):
        """One kernel that reads or writes a tensor `passes` times. Inductor's are named for it."""
        is_triton = op.startswith("triton")
        name, kernel = (op, op) if is_triton else (f"aten::{op}", KERNELS[op])
        moved = passes * math.prod(sizes) * WIDTHS[self.dtype]
        with self.machine.span(name, inputs=[tensor(sizes, self.dtype)], own_us=6):
            self.machine.launch(kernel, self.gpu.microseconds(moved))

    def elementwise(self, op, sizes):
        self.kernel_over(op, sizes, passes=3 if op in ("add", "mul") else 2)
        if op != "add":
            node, gradient = BACKWARD.get(op, ("CompiledFunctionBackward", op))
            self.on_backward(node, partial(self.kernel_over, gradient, sizes, passes=3))

    def product(self, m, n, k, layout, dtype, batch=()):
        """`layout` is cuBLAS's: its first letter says whether B is transposed, and its second A."""
        a = tensor([*batch, m, k], dtype, transposed=layout[1] == "t")
        b = tensor([*batch, k, n], dtype, transposed=layout[0] == "t")
        contiguous = [m if layout[1] == "t" else k, k if layout[0] == "t" else n, n]
        is_misaligned = dtype == "bfloat16" and any(size % 8 for size in contiguous)
        kind, calls = "misaligned" if is_misaligned else dtype, math.prod(batch)
        moved = calls * (m * k + k * n + m * n) * WIDTHS[dtype]
        us = self.gpu.microseconds(moved, 2 * calls * m * n * k, kind)
        grid = (math.ceil(n / 128), math.ceil(m / 128), calls)
        with self.machine.span("aten::bmm" if batch else "aten::mm", inputs=[a, b], own_us=12):
            self.machine.launch(gemm_kernel(self.gpu, kind, layout), us, grid=grid)

    def matmul(self, m, n, k, dtype, batch=()):
        self.product(m, n, k, "tn", dtype, batch)
        self.on_backward(
            "BmmBackward0" if batch else "MmBackward0",
            partial(self.product, n, k, m, "nt", dtype, batch),
            partial(self.product, m, k, n, "nn", dtype, batch),
        )

    def linear(self, module, tokens, n, k, dtype=None):
        dtype = dtype or self.dtype
        inputs = [tensor([tokens, k], dtype), tensor([n, k], dtype)]
        with self.machine.frame(f"nn.Module: {module}"):  # noqa: SIM117 (one encloses the other)
            with self.machine.span("aten::linear", inputs=inputs, own_us=5):
                self.matmul(tokens, n, k, dtype)

    def unfused_attention(self, heads, length):
        """`heads` counts those of every sequence in the batch."""
        self.matmul(length, length, HEAD_SIZE, self.dtype, [heads])
        with self.machine.span("aten::softmax"):
            self.elementwise("_softmax", [heads, length, length])
        self.product(length, HEAD_SIZE, length, "nn", self.dtype, [heads])
        self.on_backward(
            "BmmBackward0",
            partial(self.product, length, HEAD_SIZE, length, "nt", self.dtype, [heads]),
            partial(self.product, length, length, HEAD_SIZE, "tn", self.dtype, [heads]),
        )

    def fused_attention(self, batch, heads, length):
        sizes = [batch, heads, length, HEAD_SIZE]
        inputs = [tensor(sizes, self.dtype)] * 3
        moved, flops = 4 * math.prod(sizes) * WIDTHS[self.dtype], 4 * math.prod(sizes) * length
        if self.dtype == "float32":
            method, us = "efficient", self.gpu.microseconds(moved, flops, "float32")
            forward, backward = (f"fmha_cutlass{way}_f32_aligned_64x64_sm80" for way in "FB")
        else:
            method, us = "flash", self.gpu.microseconds(moved, flops, "attention")
            forward = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64> >(int)"
            backward = "void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<64>(int)"

        def run(suffix, given, kernel, kernel_us):
            name = f"aten::_scaled_dot_product_{method}_attention{suffix}"
            with self.machine.span(name, inputs=given, own_us=20):
                self.machine.launch(kernel, kernel_us)

        with self.machine.span("aten::scaled_dot_product_attention", inputs=inputs):
            run("", inputs, forward, us)
        node = f"ScaledDotProduct{method.title()}AttentionBackward0"
        self.on_backward(node, partial(run, "_backward", [inputs[0], *inputs], backward, 2.8 * us))

    def convolution(self, module, images, channels, side, channels_last):
        """3 by 3. The kernels want the channels last, so cuDNN converts any other layout."""
        machine, sizes = self.machine, [images, channels, side, side]
        image, weight = tensor(sizes), tensor([channels, channels, 3, 3])
        if channels_last:
            image = (sizes, [channels * side * side, 1, channels * side, channels], image[2])
        image_bytes, weight_bytes = 2 * math.prod(sizes), 2 * math.prod(weight[0])
        us = self.gpu.microseconds(2 * image_bytes, 2 * 9 * channels * math.prod(sizes)) / 0.8

        def run(way, input_bytes, output_bytes):
            for size in [] if channels_last else input_bytes:
                machine.launch(TO_NHWC, self.gpu.microseconds(2 * size) / 0.7)
            types = "bf16bf16_bf16f32_f32_nhwckrsc_nhwc_tilesize128x128x64"
            machine.launch(f"sm{self.gpu.major}0_xmma_{way}_implicit_gemm_{types}_cudnn", us)
            if not channels_last:
                machine.launch(TO_NCHW, self.gpu.microseconds(2 * output_bytes) / 0.7)

        def gradients():
            with machine.span("aten::convolution_backward", inputs=[image, image, weight]):
                run("dgrad", [image_bytes, weight_bytes], image_bytes)
                run("wgrad", [image_bytes, image_bytes], weight_bytes)

        with (
            machine.frame(f"nn.Module: {module}"),
            machine.span("aten::conv2d", inputs=[image, weight]),
            machine.span("aten::convolution", inputs=[image, weight]),
            machine.span("aten::cudnn_convolution", inputs=[image, weight], own_us=25),
        ):
            run("fprop", [image_bytes, weight_bytes], image_bytes)
        self.on_backward("ConvolutionBackward0", gradients)

    def all_reduce(self, us):
        """Starts on NCCL's stream when the kernels that are queued so far have run."""
        machine = self.machine
        inputs = [tensor([int(us * ALL_REDUCE_GB_PER_S * 1e3 / 4)], "float32")]
        with machine.span("c10d::allreduce_"), machine.span("record_param_comms", inputs=inputs):
            machine.stream_waits(NCCL_STREAM, COMPUTE_STREAM)
            with machine.span("nccl:all_reduce", "user_annotation", inputs, own_us=25):
                machine.launch(ALL_REDUCE, us, NCCL_STREAM, grid=(16, 1, 1))

    def item(self):
        machine = self.machine
        with (
            machine.frame("<built-in method item of Tensor object at 0x7f3a5c1e2d90>"),
            machine.span("aten::item", inputs=[tensor([], "float32")]),
            machine.span("aten::_local_scalar_dense", inputs=[tensor([], "float32")]),
        ):
            machine.copy("DtoH (Device -> Pageable)", 4)
