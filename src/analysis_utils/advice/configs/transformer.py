"""A transformer's sizes, and the calls that it runs on one GPU."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from analysis_utils.gemm.shapes import LINEAR

_WIDE_PRODUCTS = ("attention scores", "attention values", "router")


class Gemm(NamedTuple):
    op: str
    calls: int
    batch: int
    m: int
    n: int
    k: int
    contiguous: str = LINEAR
    layer: str = ""
    """For a backward product, the `op` of its forward one."""
    grows_with: tuple[str, ...] = ("sequence", "", "")
    """For m, n and k: the size of the model that it is proportional to, if that can be padded."""
    kind: str = "matmul"
    """One of `calls.KINDS`."""
    fused: tuple[tuple[str, int], ...] = ()
    """The further columns of attention or of experts."""

    @property
    def keeps_16_bits(self) -> bool:
        """Whether it does so in a model whose linear layers are narrower."""
        is_attention = self.kind in ("attention", "softmax")
        return is_attention or (self.layer or self.op) in _WIDE_PRODUCTS

    def gradients(self) -> list["Gemm"]:
        """For C = A @ B, the products dC @ Bᵀ and Aᵀ @ dC, on the matrices as they lie."""
        if self.kind != "matmul":
            calls = 2 * self.calls if self.kind == "experts" else self.calls
            return [self._replace(op=f"{self.op}, backward", calls=calls, layer=self.op)]
        a, b, c = list(self.contiguous)
        first, second = ("input", "weight") if self.batch == 1 else ("left", "right")
        found = [self._renamed(f"{first} gradient", "mkn", c + b + a)]
        # A gradient lies as its matrix does, so that of a linear layer's weights is dCᵀ @ A.
        if b == "k":
            return [*found, self._renamed(f"{second} gradient", "nkm", c + a + b)]
        return [*found, self._renamed(f"{second} gradient", "knm", a + c + b)]

    def _renamed(self, name: str, sizes: str, contiguous: str) -> "Gemm":
        """The product whose m, n and k are these `sizes`. `contiguous` is in the old letters."""
        m, n, k = (getattr(self, size) for size in sizes)
        layout = contiguous.translate(str.maketrans(sizes, "mnk"))
        grows_with = tuple(self.grows_with["mnk".index(size)] for size in sizes)
        op = f"{self.op}, {name}"
        return Gemm(op, self.calls, self.batch, m, n, k, layout, self.op, grows_with)


@dataclass(frozen=True)
class Latent:
    """Latent attention, as in DeepSeek-V3: queries, keys and values come through a low rank."""

    q_rank: int
    """0 if the queries are projected directly."""
    kv_rank: int
    rope_size: int
    value_size: int


@dataclass(frozen=True)
class Sparse:
    """Attention in which each query sees only the keys that are picked for it. 0 is not known."""

    keys: int = 0
    heads: int = 0
    """Of the indexer that picks them, as in DeepSeek-V3.2."""
    head_size: int = 0


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    mlp: int
    shared_mlp: int
    """Of the experts that every token passes through, together."""
    layers: int


@dataclass(frozen=True)
class Transformer:
    hidden: int
    heads: int
    mlp: int
    vocabulary: int
    layers: int
    kv_heads: int
    head_size: int
    gated: bool
    tied: bool
    positions: int = 0
    latent: Latent | None = None
    experts: Experts | None = None
    tensor_parallel: int = 1
    causal: bool = True
    window: int = 0
    """The most keys that a query sees in the `windowed_layers`."""
    windowed_layers: int = 0
    labels: int | None = None
    """The outputs of a head that stands in place of the logits; 0 if there is none to price."""
    is_pooled: bool = False
    """Whether that head sees only one token of each sequence."""
    sparse: Sparse | None = None

    @property
    def expert_mlp(self) -> int:
        return self.experts.mlp if self.experts else 0

    @property
    def dense_layers(self) -> int:
        return self.layers - (self.experts.layers if self.experts else 0)

    @property
    def mlp_sizes(self) -> set[int]:
        """Those that some layer has."""
        expert_mlp = self.expert_mlp if self.dense_layers < self.layers else 0
        return {self.mlp if self.dense_layers else 0, expert_mlp} - {0}

    def resized(self, **sizes: Any) -> "Transformer":
        if self.experts and (mlp := sizes.pop("expert_mlp", 0)):
            # Shared experts that are counted, and not sized, grow with the routed ones.
            count, rest = divmod(self.experts.shared_mlp, self.experts.mlp)
            shared = self.experts.shared_mlp if rest else count * mlp
            experts = replace(self.experts, mlp=mlp, shared_mlp=shared)
            return replace(self, experts=experts).resized(**sizes)
        return replace(self, **sizes)

    @property
    def parameters(self) -> int:
        """Of every matrix, with all experts. Biases and norms add a thousandth or so."""
        if self.tensor_parallel > 1:
            return replace(self, tensor_parallel=1).parameters
        enough = self.experts.count if self.experts else 1  # tokens, to reach every expert
        weights = sum(g.calls * g.n * g.k for g in self._projections(1) + self._mlps(enough, False))
        outputs = (1 - self.tied) * self.vocabulary if self.labels is None else self.labels
        return weights + (self.vocabulary + outputs + self.positions) * self.hidden

    @property
    def flaw(self) -> str:
        """Why it cannot run; empty if it can."""
        split, shared = self.tensor_parallel, self.experts.shared_mlp if self.experts else 0
        if self.heads % self.kv_heads:
            return f"{self.kv_heads} key-value heads do not divide the {self.heads} heads."
        sizes = {
            "heads": self.heads,
            "key-value heads": self.kv_heads if split % self.kv_heads else 0,
            "columns of the MLP": self.mlp if self.dense_layers else 0,
            "columns of an expert": self.expert_mlp,
            "columns of the shared experts": shared,
        }
        for name, size in sizes.items():
            if size % split:
                return f"A tensor parallelism of {split} does not divide the {size:,} {name}."
        return ""

    def gemms(
        self,
        sequence: int,
        micro_batch: int,
        training: bool = False,
        *,
        attention: str = "products",
        recompute: bool = False,
        is_decoding: bool = False,
    ) -> list[Gemm]:
        """`attention` is "fused", "eager", or "products" for a source that times only matmuls.

        In decoding, each sequence gets one new token, and `sequence` is the length of its cache.
        """
        queries = 1 if is_decoding else sequence
        tokens = queries * micro_batch
        *inputs, output = self._projections(tokens)
        if attention == "fused":
            inner = self._fused_attention(queries, sequence, micro_batch, is_decoding)
        else:
            inner = self._unfused_attention(queries, sequence, micro_batch)
            inner = [g for g in inner if g.kind != "softmax" or attention == "eager"]
        layers = [*inputs, *inner, output, *self._mlps(tokens, attention != "products")]
        head = self._head(tokens, micro_batch)
        forward = [*layers, *head]
        if is_decoding:  # where only the keys grow with the sequence, and no one pads a cache
            unpadded = {"sequence": ""}
            return [
                g._replace(grows_with=tuple(unpadded.get(s, s) for s in g.grows_with))
                for g in forward
            ]
        backward = [gradient for gemm in forward for gradient in gemm.gradients()]
        if recompute:
            forward = [*(gemm._replace(calls=2 * gemm.calls) for gemm in layers), *head]
        return forward + backward if training else forward

    def _head(self, tokens: int, sequences: int) -> list[Gemm]:
        if self.labels is None:
            logits = Gemm("logits", 1, 1, tokens, self._per_gpu(self.vocabulary), self.hidden)
            return [logits._replace(grows_with=("sequence", "vocabulary", ""))]
        rows, follows = (sequences, "") if self.is_pooled else (tokens, "sequence")
        classifier = Gemm("classifier", 1, 1, rows, self.labels, self.hidden)
        return [classifier._replace(grows_with=(follows, "labels", ""))] if self.labels else []

    def _per_gpu(self, size: int) -> int:
        """Rounded up, so each GPU keeps a copy of a key-value head if there are too few."""
        return -(-size // self.tensor_parallel)

    def _fused_attention(
        self, queries: int, keys: int, micro_batch: int, is_decoding: bool
    ) -> list[Gemm]:
        heads, size = self._per_gpu(self.heads), self.head_size
        kv_heads = math.gcd(self._per_gpu(self.kv_heads), heads)
        latent = 0
        if self.latent and is_decoding:  # all heads read one cache, whose keys hold the values
            latent = self.latent.kv_rank
            kv_heads, size = 1, latent + self.latent.rope_size
        layers = {"attention": (self.layers - self.windowed_layers, 0)}
        layers["sliding attention"] = (self.windowed_layers, self.window)
        if self.sparse:  # a window of as many keys does the same arithmetic
            priced = self.layers if self.sparse.keys else 0
            layers = {"attention over the picked keys": (priced, self.sparse.keys)}
        about = {"heads": heads, "kv_heads": kv_heads, "causal": self.causal, "latent": latent}
        return [
            Gemm(op, count, micro_batch, queries, keys, size, "kkk")._replace(
                grows_with=("sequence", "sequence", ""),
                kind="attention",
                fused=(*about.items(), ("window", window)),
            )
            for op, (count, window) in layers.items()
            if count
        ]

    def _unfused_attention(self, queries: int, keys: int, micro_batch: int) -> list[Gemm]:
        heads = micro_batch * self._per_gpu(self.heads)
        scores = Gemm("attention scores", self.layers, heads, queries, keys, self.head_size)
        scores = scores._replace(grows_with=("sequence", "sequence", ""))
        values = Gemm(
            "attention values", self.layers, heads, queries, self._value_size, keys, "knn"
        )
        return [
            scores,
            scores._replace(op="softmax", k=1, contiguous="kkk", kind="softmax"),
            values._replace(grows_with=("sequence", "", "sequence")),
        ]

    @property
    def _value_size(self) -> int:
        return self.latent.value_size if self.latent else self.head_size

    def _projections(self, tokens: int) -> list[Gemm]:
        heads, kv_heads = self._per_gpu(self.heads), self._per_gpu(self.kv_heads)
        sizes = {"qkv": ((heads + 2 * kv_heads) * self.head_size, self.hidden)}
        if latent := self.latent:
            sizes = {
                "query down": (latent.q_rank, self.hidden),
                "query up": (heads * self.head_size, latent.q_rank or self.hidden),
                "key-value down": (latent.kv_rank + latent.rope_size, self.hidden),
                "key-value up": (
                    heads * (self.head_size - latent.rope_size + latent.value_size),
                    latent.kv_rank,
                ),
            }
        if (sparse := self.sparse) and sparse.heads and sparse.head_size:  # whole on each GPU
            source = (latent.q_rank if latent else 0) or self.hidden
            sizes["indexer's queries"] = (sparse.heads * sparse.head_size, source)
            sizes["indexer's keys"] = (sparse.head_size, self.hidden)
            sizes["indexer's weights"] = (sparse.heads, self.hidden)
        sizes["attention output"] = (self.hidden, heads * self._value_size)
        return [Gemm(op, self.layers, 1, tokens, n, k) for op, (n, k) in sizes.items() if n]

    def _mlps(self, tokens: int, is_fused: bool) -> list[Gemm]:
        found = self._mlp("mlp", self.dense_layers, tokens, self.mlp, "mlp")
        if (experts := self.experts) and experts.layers:
            found.append(Gemm("router", experts.layers, 1, tokens, experts.count, self.hidden))
            found += self._routed(experts, tokens, is_fused)
            follows = "" if experts.shared_mlp % experts.mlp else "expert_mlp"  # as in `resized`
            found += self._mlp("shared expert", experts.layers, tokens, experts.shared_mlp, follows)
        return found

    def _routed(self, experts: Experts, tokens: int, is_fused: bool) -> list[Gemm]:
        if not is_fused:
            each = -(-tokens * experts.active // experts.count)  # an even split
            busy = min(experts.count, tokens * experts.active)
            return self._mlp("expert", experts.layers * busy, each, experts.mlp, "expert_mlp")
        about = {"experts": experts.count, "top_k": experts.active, "gated": self.gated}
        layer = Gemm("experts", experts.layers, 1, tokens, self._per_gpu(experts.mlp), self.hidden)
        grows_with = ("sequence", "expert_mlp", "")
        return [layer._replace(grows_with=grows_with, kind="experts", fused=(*about.items(),))]

    def _mlp(self, name: str, calls: int, tokens: int, size: int, grows_with: str) -> list[Gemm]:
        size = self._per_gpu(size)
        if not (calls and size):
            return []
        up = Gemm(f"{name} up", calls * (1 + self.gated), 1, tokens, size, self.hidden)
        down = Gemm(f"{name} down", calls, 1, tokens, self.hidden, size)
        return [
            up._replace(grows_with=("sequence", grows_with, "")),
            down._replace(grows_with=("sequence", "", grows_with)),
        ]
