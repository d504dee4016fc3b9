"""The calls of any torch.nn.Module, from one pass of a stand-in that shares none of its state."""

import math
import re
import sys
import warnings
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from analysis_utils.advice.pytorch import back_ends
from analysis_utils.advice.pytorch.isolation import isolated
from analysis_utils.advice.pytorch.layers import (
    Layer,
    linear_layers,
    padded_by_inductor,
    plain_path,
    uncompiled,
)
from analysis_utils.advice.pytorch.offsets import Weights
from analysis_utils.advice.pytorch.stand_in import MetaDevice, stand_in_for, tensors_in
from analysis_utils.advice.pytorch.tokens import tokens_of
from analysis_utils.errors import InputError
from analysis_utils.gemm import settings
from analysis_utils.gemm.read.products import FIRST_MATRIX, product
from analysis_utils.profiler.events import Inputs
from analysis_utils.trace.operations import attention_sizes
from analysis_utils.wording import modules_text, shorten

_ATTENTION = nn.functional.scaled_dot_product_attention
_OTHER_PRODUCTS = {"mv", "addmv", "addbmm", "_trilinear", "mkldnn_rnn_layer", "_cudnn_rnn"}
_MAY_MULTIPLY = re.compile(
    r"mm$|mm_(?!reduce)|matmul|attention|transformer|(?:^|_)linear(?:_|$)|linalg_(?!vector_norm|cross)"
    r"|fft_|cdist|euclidean_dist|rnn|lstm|gru|(?:^|_)conv(?!ert)|cholesky|_solve"
)
_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")
_OWN_OPERATORS = re.compile(r"prims?|profiler|fsdp|inductor|_?c10d.*|_?dtensor")
_next_node = torch.autograd._get_sequence_nr  # noqa: SLF001 (PyTorch has no public name for these)
_running_node = torch._C._current_autograd_node  # noqa: SLF001
_run_backward = torch.autograd.Variable._execution_engine.run_backward  # noqa: SLF001
"""`torch.autograd.backward` would switch the modes off, which checkpointed layers need."""


@dataclass
class Capture:
    rows: list[dict[str, Any]]
    """One for each call, with its `module` and those of the `calls.CALL_COLUMNS` that apply.

    Attention also has its `value_size`, any `obstacle` to a fused kernel, and the `masked_window`
    that its mask holds. A softmax has the head size as its `depth`, and what its scores `need`. A
    matmul may have a `shifted_weight` and its `shift`. Checkpointing's calls are `is_recomputed`.
    """
    layers: dict[str, Layer]
    """By path, the linear layers of the model itself."""
    weight_sizes: set[int]
    scale_sizes: set[int]
    """Those of the vectors outside linear layers, such as a norm's weights."""
    input_sizes: set[int]
    output_sizes: set[int]
    """The last size of each output, such as the vocabulary."""
    parameters: int
    tokens: int | None
    """Those of one pass, if the model works on tokens."""
    unknown_operators: list[str]
    """Those that may hold matrix products and have no row, such as an extension's."""
    unused_weights: dict[str, tuple[int, ...]]
    """By name, the shape of each matrix that the pass never read, nor one of the same shape."""
    shifters: dict[str, int]
    """With their bytes, the tensors that have pushed a weight off its alignment."""
    notes: list[str]
    compiled_modules: set[str] = field(default_factory=set)
    """The paths of those that Inductor compiles."""
    has_cuda: bool = False
    is_real: bool = False
    """Whether the pass needed real tensors."""


class _TooLong(Exception):
    """A run on real tensors has used up what it may compute."""


def capture(model: Any, inputs: Any, training: bool, run_for_real: bool = False) -> Capture:
    """On the meta device. If that fails, on the model's own tensors, as long as that is quick."""
    found = _captured(checked(model), split_inputs(inputs), training, run_for_real)
    compiled = padded_by_inductor(model)
    found.compiled_modules = {
        plain_path(path) for path, own in checked(model).named_modules() if id(own) in compiled
    }
    return found


def _captured(model: Any, given: Any, training: bool, run_for_real: bool) -> Capture:
    tensors = [*model.parameters(), *tensors_in(given)]
    try:
        return _run(model, given, training, _Recorder(is_real=False))
    except InputError as error:
        on_meta = f"On PyTorch's meta device, {str(error).replace('The', 'the', 1)}"
        if any(tensor.is_meta or type(tensor).__name__ == "DTensor" for tensor in tensors):
            cause = "If it reads the values of tensors, it needs whole, real weights and inputs."
            raise InputError(f"{on_meta} {cause}") from error
    is_on_a_cpu = any(weight.is_cpu for weight in model.parameters())
    most_flops = settings.MOST_UNASKED if is_on_a_cpu and not run_for_real else math.inf
    try:
        found = _run(model, given, training, _Recorder(is_real=True, most_flops=most_flops))
    except _TooLong:
        raise InputError(
            f"{on_meta} A pass on its real tensors may take minutes on the CPU. To run one, pass "
            "run_for_real=True, or move the model to a GPU."
        ) from None
    found.is_real = True
    found.notes.append(f"{on_meta} So it ran on its real tensors.")
    return found


def checked(model: Any) -> Any:
    """The module itself, without a wrapper of torch.compile or DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return checked(model.module)
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise InputError("The first FSDP hides the weights. Give the model before you wrap it.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy layers with no sizes yet. Call it once first.")
    compiled = uncompiled(model)
    return model if compiled is None else checked(compiled)


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, torch.Tensor):
        return (inputs,), {}
    if not isinstance(inputs, tuple | list):
        raise InputError("Give the model's inputs as a tuple, as in inputs=(ids,), or as a dict.")
    return tuple(inputs), {}


def _run(model: Any, given: Any, training: bool, recorder: "_Recorder") -> Capture:
    try:
        with isolated(model, training):
            stand_in, (arguments, keywords) = stand_in_for(model, given, recorder.is_real, training)
            recorder.watch(stand_in)
            with _FusedAttention(recorder), recorder:
                outputs = stand_in(*arguments, **keywords)
                if training:
                    _backward(outputs)
    except _TooLong:
        raise
    except Exception as error:  # whatever the user's own code raises
        place = modules_text([recorder.place_of(error)]) or "its top level"
        cause = shorten(f"{type(error).__name__}: {error}".partition("\n")[0], 300).rstrip(".")
        raise InputError(f"The model failed in {place} ({cause}).") from error
    layers, weights = linear_layers(model, training), list(stand_in.parameters())
    others = (module for path, module in stand_in.named_modules() if path not in layers)
    vectors = [w for module in others for w in module.parameters(recurse=False) if w.ndim == 1]
    matrices = {name: w for name, w in stand_in.named_parameters() if w.ndim > 1}
    used = {tuple(w.shape) for w in matrices.values() if id(w) in recorder.read_weights}
    shifted = {row["shifted_weight"] for row in recorder.rows if "shifted_weight" in row}
    return Capture(
        recorder.rows,
        layers,
        weight_sizes={size for weight in weights for size in weight.shape},
        scale_sizes=set(map(len, vectors)),
        input_sizes={size for tensor in tensors_in(given) for size in tensor.shape},
        output_sizes={output.shape[-1] for output in tensors_in(outputs) if output.ndim},
        parameters=sum(weight.numel() for weight in weights),
        tokens=tokens_of(recorder.rows, layers, recorder.lookups),
        unknown_operators=sorted(recorder.unknown_operators),
        unused_weights={
            n: tuple(w.shape) for n, w in matrices.items() if tuple(w.shape) not in used
        },
        shifters=Weights(model).shifters(shifted),
        notes=[],
        has_cuda=torch.cuda.is_available(),
    )


def _backward(outputs: Any) -> None:
    """From the loss if the model returns one, and else from all its outputs."""
    learned = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    if not learned:
        raise ValueError("no output depends on a weight that requires a gradient")
    ends = [tensor for tensor in learned if tensor.ndim == 0] or learned
    seeds = tuple(torch.ones_like(end) for end in ends)
    _run_backward(tuple(ends), seeds, False, False, (), True, accumulate_grad=True)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Sees every operation that reaches a kernel, and knows the module that asked for it."""

    supports_higher_order_operators = True

    def __init__(self, is_real: bool, most_flops: float = math.inf) -> None:
        super().__init__()
        self.is_real, self._flops_left = is_real, most_flops
        self._meta = None if is_real else MetaDevice()
        self.rows: list[dict[str, Any]] = []
        self.unknown_operators: set[str] = set()
        self.read_weights: set[int] = set()
        """The `id` of each parameter that an operation took."""
        self.lookups: set[int] = set()
        """The number of ids in each call of an embedding."""
        self._capped: dict[str, Any] | None = None
        """The last product whose result went through a tanh."""
        self._failure: tuple[BaseException | None, str] = (None, "")
        self._open: list[tuple[str, Any]] = []
        self._tokens: dict[str, int] = {}
        """By module, the rows of its first input."""
        self._softmaxes: dict[tuple[str, int], dict[str, Any]] = {}
        """By module and number of elements, the row of each softmax over attention's scores."""
        self._is_cast = False
        self._cast_modules: set[str] = set()
        self._fused: dict[str, Any] | None = None
        self._origins: list[tuple[int, str, dict[str, Any] | None]] = [(0, "", None)]
        """From each number on, autograd's nodes belong to this module and call of attention."""
        self._undifferentiated: set[int] = set()
        """The `id` of each row of attention whose backward pass has no row yet."""

    def place_of(self, error: BaseException) -> str:
        """The innermost module that this error has left."""
        return self._failure[1] if self._failure[0] is error else ""

    @property
    def _path(self) -> str:
        return self._open[-1][0] if self._open else ""

    def watch(self, model: Any) -> None:
        self._weights = Weights(model)
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, path))
            # Checkpointing leaves its modules by an exception, as soon as it has what it needs.
            module.register_forward_hook(partial(self._leave, path), prepend=True, always_call=True)

    def _enter(self, path: str, module: Any, arguments: Any) -> None:
        self._open.append((path, module))
        if arguments and isinstance(arguments[0], torch.Tensor) and not arguments[0].is_nested:
            self._tokens[path] = math.prod(arguments[0].shape[:-1])
        self._mark()

    def _leave(self, path: str, *_: Any) -> None:
        if sys.exception() is not self._failure[0]:
            self._failure = (sys.exception(), path)
        if self._open and self._path == path:  # not if one of its earlier hooks has failed
            self._open.pop()
        self._mark()

    def _spend(self, row: dict[str, Any] | None) -> None:
        if row:
            self._flops_left -= (
                2.0 * row["batch"] * row["m"] * row["n"] * row["k"] * row.get("heads", 1)
            )
        if self._flops_left < 0:
            raise _TooLong

    def _mark(self) -> None:
        self._is_cast = any(map(torch.is_autocast_enabled, ("cuda", "cpu")))
        if self._is_cast:
            self._cast_modules.add(self._path)
        self._origins.append((_next_node(), self._path, self._fused))

    def attend(self, query: Any, key: Any, value: Any, *more: Any, **named: Any) -> Any:
        """The meta device splits attention into matmuls, so it is recorded here, above that."""
        options = dict(zip(["attn_mask", "dropout_p", "is_causal"], more, strict=False)) | named
        mask, module = options.get("attn_mask"), self._open[-1][1] if self._open else None
        is_a_bias = back_ends.is_causal_bias(mask)
        # A mask's values are not known, but transformers' modules say whether it is causal.
        says_so = is_a_bias or (mask is not None and getattr(module, "is_causal", False))
        sizes = attention_sizes([1, *query.shape], [1, *key.shape]) or {}
        names = {"queries": "m", "keys": "n", "head_size": "k"}
        row = {names.get(name, name): size for name, size in sizes.items()}
        row |= {"kind": "attention", "op": "attention", "contiguous": "kkk", "module": self._path}
        row |= {"causal": bool(options.get("is_causal") or says_so is True), "dtype": "bfloat16"}
        row["obstacle"] = back_ends.obstacle(query, key, value, options)
        row["value_size"] = value.shape[-1]
        row["masked_window"] = back_ends.window_in(mask, module)
        row["is_recomputed"] = _running_node() is not None
        if is_flex := isinstance(options.get("scale"), back_ends.FlexScale):
            self.unknown_operators.add("flex_attention")
        if sizes and not is_flex:
            self.rows.append(row)
            self._undifferentiated.add(id(row))
        self._spend(row if sizes else None)
        self._fused = row
        self._mark()
        try:
            if query.is_meta:  # autocast does not reach the meta device
                key, value = key.to(query.dtype), value.to(query.dtype)
                options["is_causal"] = False  # or else each layer fills a mask in real memory
                options["attn_mask"] = None if is_a_bias else mask
            return _ATTENTION(query, key, value, **options)
        finally:
            self._fused = None
            self._mark()

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        inputs = tensors_in((arguments, named))
        named = named or {}
        if isinstance(op, HigherOrderOperator):  # such as flex_attention, whose inside is not seen
            self.unknown_operators.add(op.name())
            return op(*arguments, **named)
        node, path, fused = _running_node(), self._path, self._fused
        row = None if fused else _matmul(op, arguments)
        self._spend(row)  # before it runs, since one product can take minutes
        if self._meta:
            output = self._meta.call(op, arguments, named, inputs)
        else:
            output = op(*arguments, **named)
        if not (fused or row):
            self._spend(row := _unpriced(op, arguments, output))
        self.read_weights.update(id(x) for x in inputs if isinstance(x, nn.Parameter))
        # With checkpointing, a forward pass runs again inside a node, and with gradients on.
        is_forward = torch.is_grad_enabled() or bool(self._open)
        if is_backward := node is not None and not is_forward:
            number = node._sequence_nr()  # noqa: SLF001
            _, path, fused = self._origins[
                bisect_right(self._origins, number, key=lambda o: o[0]) - 1
            ]
            if fused and id(fused) in self._undifferentiated:
                self._undifferentiated.remove(id(fused))
                self.rows.append(fused | {"is_backward": True, "is_recomputed": False})
        if not (fused or row) and _may_multiply(op) and all(x.numel() for x in inputs):
            self.unknown_operators.add(op.name().partition(".")[0])
        if row and row["kind"] == "matmul":
            first = FIRST_MATRIX[op.name().partition(".")[0]]
            row |= self._weights.shift(arguments[first : first + 2], path in self._cast_modules)
            row["module_tokens"] = self._tokens.get(path, 0)
        if op.name() == "aten::embedding":
            self.lookups.add(inputs[1].numel())
        if op.name() in ("aten::tanh", "aten::tanh_") and self.rows:
            last = self.rows[-1]
            self._capped = (
                last if inputs[0].numel() == last["batch"] * last["m"] * last["n"] else None
            )
        if not fused and op.name().startswith(_SOFTMAXES):
            row = self._softmax(inputs[0], path, is_backward)
        if row and not fused:
            when = {
                "is_backward": is_backward,
                "is_recomputed": node is not None and not is_backward,
            }
            self.rows.append(row | when | {"module": path, "is_cast": self._is_cast})
        return output

    def _softmax(self, scores: Any, path: str, is_backward: bool) -> dict[str, Any] | None:
        """Attention that is written out shows as a softmax of what a batched product has made."""
        if is_backward:
            return self._softmaxes.get((path, scores.numel()))
        last: dict[str, Any] = self.rows[-1] if self.rows else {"op": ""}
        if "bmm" not in last["op"] or scores.ndim < 3:
            return None
        sinks = scores.shape[-1] - last["n"]  # GPT-OSS adds a column
        if sinks not in (0, 1) or math.prod(scores.shape[:-1]) != last["batch"] * last["m"]:
            return None
        row = {name: last[name] for name in ("batch", "m", "n", "dtype")}
        row |= {"kind": "softmax", "op": "softmax", "k": 1, "contiguous": "kkk"}
        is_causal = bool(self._open) and getattr(self._open[-1][1], "is_causal", False) is True
        row |= {"depth": last["k"], "causal": is_causal}
        row["need"] = "soft_cap" if self._capped is last else "sinks" if sinks else ""
        self._softmaxes[path, scores.numel()] = row
        return row


def _matmul(op: Any, arguments: Any) -> dict[str, Any] | None:
    if (name := op.name().partition(".")[0]) not in FIRST_MATRIX:
        return None
    given = [x if isinstance(x, torch.Tensor) else torch.empty(()) for x in arguments]
    types = [str(x.dtype).removeprefix("torch.").replace("int32", "int") for x in given]
    shapes, strides = [list(x.shape) for x in given], [list(x.stride()) for x in given]
    row = product(name, Inputs(shapes, [], strides, types))
    return row and row | {"kind": "matmul"}


def _may_multiply(op: Any) -> bool:
    """By its name, if it is PyTorch's own. Anyone else's operator may do anything."""
    library, _, name = op.name().partition(".")[0].partition("::")
    if library == "aten":
        return bool(_MAY_MULTIPLY.search(name))
    return not _OWN_OPERATORS.fullmatch(library)


def _unpriced(op: Any, arguments: Any, output: Any) -> dict[str, Any] | None:
    name = op.name().partition(".")[0].removeprefix("aten::")
    if name.startswith("convolution"):
        is_backward = name == "convolution_backward"
        result, given, weight = arguments[:3] if is_backward else (output, *arguments[:2])
        is_transposed = arguments[7 if is_backward else 6]
        rows, depth = (given if is_transposed else result).numel(), math.prod(weight.shape[1:])
        times, name = sum(arguments[-1][:2]) if is_backward else 1, "convolution"
    elif name in _OTHER_PRODUCTS:
        rows, depth, times = tensors_in(output)[0].numel(), tensors_in(arguments)[1].shape[-1], 1
    else:
        return None
    sizes = {"batch": 1, "m": rows, "n": 1, "k": depth * times, "dtype": "", "contiguous": ""}
    return {"kind": "unpriced", "op": name.strip("_"), **sizes} if rows * depth * times else None


class _FusedAttention(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._attend = recorder.attend

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if function is _ATTENTION:
            return self._attend(*arguments, **named or {})
        if function in (nn.functional.multi_head_attention_forward, torch.autograd.backward):
            # This mode is switched off inside the functions that it handles.
            with patch.object(nn.functional, "scaled_dot_product_attention", self._attend):
                return function(*arguments, **named or {})
        return function(*arguments, **named or {})


def from_config(content: dict[str, Any], batch: int, length: int, attention: str | None) -> Any:
    """A transformers model on the meta device, and its inputs. No repository's code is run."""
    import transformers

    settings = _without_code(content)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it remarks on token ids, which cost no time
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            config = transformers.AutoConfig.for_model(**settings)
            is_pair = getattr(config, "is_encoder_decoder", False)
            maker = (
                transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
            )
            how = {"attn_implementation": "eager"} if attention == "eager" else {}
            config = config if is_pair else config.get_text_config()
            model = maker.from_config(config, trust_remote_code=False, **how).to(torch.bfloat16)
    except Exception as error:  # transformers raises many kinds for a config that it cannot build
        cause = shorten(str(error).partition("\n")[0], 120)
        raise InputError(f"transformers cannot build it either ({cause}).") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    names = ["input_ids", "decoder_input_ids"] if is_pair else ["input_ids"]
    inputs = dict.fromkeys(names, torch.zeros(batch, length, dtype=torch.long))
    return model, inputs | {"use_cache": False}


def _without_code(content: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that can name code to download, or that quantize."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if not any(
            word in str(key) for word in ("auto_map", "implementation", "quantization", "kernels")
        )
    }
