"""Simulated timings, laid out as each tool prints them. The layouts follow the tools' sources.

Each writer takes a frame of batch, m, n, k and seconds, and returns the file's text.
"""

import numpy as np
import pandas as pd
import simulate_gemm as simulate


def timings(rows=40):
    """A sweep of k, on a GPU that is slower unless k is a multiple of 8."""
    shapes = simulate.shapes(m=2048, n=768, k=1024 + 2 * np.arange(rows))
    gpu = simulate.Gpu(slowdown={2: 2.0, 4: 1.5})
    return simulate.sweep(gpu, shapes, np.random.default_rng(0))


def csv(table):
    return (table[["m", "n", "k", "dtype"]].assign(time_us=(table.seconds * 1e6).round(4))).to_csv(
        index=False
    )


def json_lines(table):
    rows = table[["m", "n", "k"]].assign(latency_ms=table.seconds * 1e3)
    return rows.to_json(orient="records", lines=True)


CUTLASS_HEADER = (
    "Problem,Provider,OperationKind,Operation,Disposition,Status,gemm_kind,m,n,k,A,B,C,D,alpha,"
    "beta,split_k_slices,batch_count,accum,cta_m,cta_n,cta_k,Bytes,Flops,Flops/Byte,Runtime,GB/s,"
    "GFLOPs\n"
)


def cutlass(table, kernel="cutlass_tensorop_s16816gemm_f16_256x128_64x3_tn_align2"):
    text = CUTLASS_HEADER
    for i, row in enumerate(table.itertuples(), start=1):
        flops = 2 * row.batch * row.m * row.n * (row.k + 1)
        text += (
            f"{i},CUTLASS,gemm,{kernel},passed,success,universal,{row.m},{row.n},{row.k},f16:row,"
            f"f16:column,f32:column,f32:column,1,0,1,{row.batch},f32,256,128,64,9000,{flops},77,"
            f"{row.seconds * 1e3:.6g},412.5,{flops / row.seconds / 1e9:.6g}\n"
        )
    return text


def tunableop(table):
    text = "Validator,PT_VERSION,2.9.1\nValidator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n"
    return text + "".join(
        f"GemmTunableOp_BFloat16_TN,tn_{r.n}_{r.m}_{r.k}_ld_{r.k}_{r.k}_{r.n},Gemm_Hipblaslt_77,"
        f"{r.seconds * 1e3:.6g}\n"
        for r in table.itertuples()
    )


def hipblaslt(table, solution=0, device="AMD Instinct MI300X"):
    return "".join(
        f"Device ID 0 : {device} gfx942:sramecc+:xnack-\n"
        "with 206.1 GB memory, max. SCLK 2100 MHz, max. MCLK 1300 MHz, compute capability 9.4\n\n"
        "Is supported 1 / Total solutions: 1\n"
        f"[{solution}]:transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,a_type,b_type,"
        "c_type,d_type,compute_type,activation_type,hipblaslt-Gflops,hipblaslt-GB/s,us\n"
        f"    T,N,0,{r.batch},{r.m},{r.n},{r.k},1,{r.k},bf16_r,bf16_r,bf16_r,bf16_r,f32_r,none,"
        f"{r.tflops * 1e3:.6g},312.5,{r.seconds * 1e6:.6g}\n"
        for r in table.itertuples()
    )


def rocblas(table):
    return "".join(
        f"./rocblas-bench -f gemm -r h --transposeA N --transposeB T -m {r.m} -n {r.n} -k {r.k}\n"
        "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us\n"
        f"N,T,{r.m},{r.n},{r.k},1,{r.m},0,{r.n},{r.m}, {r.tflops * 1e3:.6g}, "
        f"{r.seconds * 1e6:.6g}\n"
        for r in table.itertuples()
    )


def triton_frame(table, label=" (TFLOPS)"):
    sizes = table[["m", "n", "k"]].astype(float).rename(columns=str.upper)
    return sizes.assign(**{f"cuBLAS{label}": table.tflops, f"Triton{label}": 0.9 * table.tflops})


def triton(table, title="matmul-performance-fp16", label=" (TFLOPS)"):
    return f"{title}:\n{triton_frame(table, label).to_string()}\n"


def triton_csv(table):
    return triton_frame(table).to_csv(float_format="%.6f", index=False)


def aiconfigurator(table):
    about = {"framework": "VLLM", "version": "1.0", "device": "Simulated", "op_name": "gemm"}
    about |= {"kernel_source": "default", "gemm_dtype": "bfloat16"}
    columns = {name: table[name] for name in "mnk"} | {"latency": table.seconds * 1e3}
    return pd.DataFrame(about | columns).to_csv(index=False)


WRITERS = [csv, json_lines, cutlass, tunableop, hipblaslt, rocblas, triton, triton_csv]
WRITERS += [aiconfigurator]
