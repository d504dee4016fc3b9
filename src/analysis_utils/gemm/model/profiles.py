"""Profiles: a GPU's cost model as stored coefficients, which answers with no timings at hand."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis_utils import wording
from analysis_utils.errors import InputError
from analysis_utils.files import json_text
from analysis_utils.files.outputs import write_text
from analysis_utils.files.sources import read_source
from analysis_utils.gemm.model import fused
from analysis_utils.gemm.model.cost import Costs, Kernel
from analysis_utils.gemm.model.fused import HeadSteps, Roofline
from analysis_utils.gemm.model.surfaces import (
    CLASSES,
    FEATURES,
    LABELS,
    STEP,
    Errors,
    Limits,
    Part,
    Surface,
)
from analysis_utils.gemm.shapes import LINEAR, SETUP, as_measured, element_bytes, flops
from analysis_utils.gemm.sweeps import checked_contiguous, checked_sizes, labels

FOLDER = Path(__file__).with_name("gpus")
FORMAT_VERSION = 2
_KIND = "gemm_profile"
_ESTIMATED = [
    "seconds",
    "floor",
    "misalignment",
    "loss",
    "margin",
    "faster",
    "slower",
    "outside",
    "covered",
]
USUAL_TYPE = "bfloat16"


@dataclass(frozen=True, repr=False)
class Profile:
    """A GPU's fitted coefficients. It predicts the time of a GEMM with no timings at hand."""

    name: str
    parts: list[Part]
    """What predictions read. It may change from one release to the next."""
    source: str = ""
    """Who measured it."""
    measured: str = ""
    """What was measured on this very GPU."""
    borrowed: dict[str, str] = field(default_factory=dict)
    """For "misalignment", "batches" and "head sizes", the GPU that their cost is taken from."""
    limits: Limits | None = None
    """This and what follows belong to the bundled GPUs only, and may change like `parts`."""
    attention: dict[str, Roofline] = field(default_factory=dict)
    """By `fused.regime_of`."""
    head_steps: HeadSteps | None = None
    experts: dict[str, Roofline] = field(default_factory=dict)
    """By data type."""

    @property
    def dtypes(self) -> list[str]:
        return self._known("dtype")

    def predict(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """Predict the throughput of any shapes.

        Parameters
        ----------
        shapes : DataFrame
            With ``m, n, k``, and optionally ``batch, dtype, contiguous``. The default is a linear
            layer in bfloat16, or else what the profile has. A saved model also takes
            ``op, layout, device``.

        Returns
        -------
        DataFrame
            On the same index: ``tflops``, with ``low, high``, a 90% interval; ``seconds``; and
            ``outside``, true beyond the measured sizes. A bundled GPU's interval allows for
            another machine and other software.

        Examples
        --------
        >>> gemm.profile("h200").predict(pd.DataFrame({"m": 8192, "n": [50257, 50264], "k": 768}))
        """
        found = self.estimate(shapes)
        tflops = flops(checked_sizes(shapes)) / found.seconds / 1e12
        low, high = tflops * np.exp(-found.slower), tflops * np.exp(found.faster)
        predicted = pd.DataFrame({"tflops": tflops, "low": low, "high": high})
        return predicted.join(found[["seconds", "outside"]]).set_axis(shapes.index)

    def predict_attention(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Predict the time of fused attention in 16 bits.

        Parameters
        ----------
        calls : DataFrame
            With ``batch, heads, kv_heads, queries, keys, head_size, causal``. In decoding,
            ``queries`` is 1. Optional are ``window``, the most keys that a query sees (0 for all),
            ``backward``, true for the time of the backward pass alone, and ``latent``: in decoding
            from a latent cache of ``head_size`` numbers a token, how many of them are the values.

        Returns
        -------
        DataFrame
            On the same index: ``seconds``, with ``low, high``, a 90% interval that allows for
            another machine and library; and ``outside``, true where no such call was measured.

        Examples
        --------
        >>> sizes = {"batch": 4, "heads": 32, "kv_heads": 8, "queries": 2048, "keys": 2048}
        >>> calls = pd.DataFrame(sizes | {"head_size": [96, 128], "causal": True})
        >>> gemm.profile("h100").predict_attention(calls)
        """
        return _with_interval(self.estimate_attention(calls)).set_axis(calls.index)

    def predict_experts(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Predict the forward time of one layer of experts, routing and activation included.

        Parameters
        ----------
        calls : DataFrame
            With ``tokens, hidden_size, expert_size, experts, top_k``, as they are on one GPU.
            Optional are ``gated`` (true by default) and ``dtype`` (bfloat16).

        Returns
        -------
        DataFrame
            As for `predict_attention`.

        Examples
        --------
        >>> sizes = {"hidden_size": 4096, "expert_size": 14336, "experts": 8, "top_k": 2}
        >>> gemm.profile("h100").predict_experts(pd.DataFrame(sizes | {"tokens": [1, 8192]}))
        """
        return _with_interval(self.estimate_experts(calls)).set_axis(calls.index)

    def estimate_attention(self, calls: pd.DataFrame) -> pd.DataFrame:
        """`fused.attention`, with how much `faster` or `slower` another machine may be."""
        if not (self.attention and self.head_steps and self.limits):
            raise self._lacks("attention")
        asked = fused.checked_attention(calls)
        found = fused.attention(asked, self.attention, self.head_steps, self.limits)
        return self._on_any_machine(found, self.head_steps.library)

    def estimate_experts(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Like `estimate_attention`. A misaligned size costs what it costs in a matmul."""
        if not (self.experts and self.limits):
            raise self._lacks("experts")
        asked, found = fused.checked_experts(calls), []
        for dtype, alike in asked.groupby("dtype"):
            meant = self._meant("dtype", dtype)
            kernel = self.experts.get(meant) or self.experts.get(
                runs_like(meant, [*self.experts]) or ""
            )
            if kernel is None:
                raise self._lacks(f"experts in {meant}")
            timed = fused.experts(alike, kernel, element_bytes(meant) or 2, self.limits)
            rows = np.ceil(alike.tokens * alike.top_k / alike.experts)
            shapes = pd.DataFrame({"m": rows, "n": alike.expert_size, "k": alike.hidden_size})
            slowed = self.estimate(shapes.assign(dtype=meant)).misalignment.to_numpy()
            slowed = slowed * ((shapes.n % 8 != 0) | (shapes.k % 8 != 0))
            found.append(
                timed.assign(
                    seconds=timed.seconds * np.exp(slowed),
                    margin=np.hypot(timed.margin, slowed / 2),
                    misalignment=slowed,
                )
            )
        columns = ["seconds", "margin", "outside", "floor", "misalignment"]
        every = (
            pd.concat(found).sort_index() if found else pd.DataFrame(columns=columns, dtype=float)
        )
        return self._on_any_machine(every)

    def _on_any_machine(self, found: pd.DataFrame, library: float = 0) -> pd.DataFrame:
        """`library` is by how much another library's kernel was slower, or else faster."""
        faster, slower = np.hypot(self.parts[0].errors.machine, [min(library, 0), max(library, 0)])
        return found.assign(
            faster=np.hypot(found.margin, faster), slower=np.hypot(found.margin, slower)
        )

    def _lacks(self, what: str) -> InputError:
        return InputError(f"The profile {self.name} has no timings of {what}. Use a bundled GPU.")

    def estimate(self, shapes: pd.DataFrame) -> pd.DataFrame:
        """`Part.estimate` for each shape, from the nearest part that could be meant."""
        query = checked_sizes(shapes).assign(contiguous=checked_contiguous(shapes))
        asked = query[["contiguous"]].assign(**{n: labels(shapes, n) for n in ["op", *SETUP]})
        found = []
        for key, rows in asked.groupby(list(asked)).indices.items():
            parts, alike = self.parts_for(dict(zip(asked, key, strict=True))), query.iloc[rows]
            nearest = np.argmin([part.distance(alike) for part in parts], axis=0)
            found += [
                parts[i].estimate(alike[nearest == i], self.limits) for i in np.unique(nearest)
            ]
        return (
            pd.concat(found).sort_index()
            if found
            else pd.DataFrame(columns=_ESTIMATED, dtype=float)
        )

    def parts_for(self, asked: dict[str, str]) -> list[Part]:
        """Those that these `LABELS` could mean."""
        wanted = [(name, self._meant(name, asked.get(name, ""))) for name in SETUP]
        wanted += [(name, asked.get(name, "")) for name in LABELS if name not in SETUP]
        parts = self.parts
        for name, value in [*wanted, ("contiguous", LINEAR)]:
            parts = [part for part in parts if part.labels[name] == value] or parts
        return parts

    def _known(self, name: str) -> list[str]:
        return sorted({part.labels[name] for part in self.parts} - {""})

    def _meant(self, name: str, asked: str) -> str:
        known = self._known(name)
        if name == "dtype":
            asked = asked or (USUAL_TYPE if USUAL_TYPE in known else "")
            if as_measured(asked, known) not in known and (alike := runs_like(asked, known)):
                return alike
        if (meant := as_measured(asked, known)) in known or len(known) <= (not asked):
            return meant
        wrong = f"has no {name} {asked}" if asked else f"needs a {name}"
        raise InputError(f"The profile {self.name} {wrong}. Choose {wording.listing(known, 'or')}.")

    def __repr__(self) -> str:
        types = f" in {wording.listing(self.dtypes)}" if self.dtypes else ""
        return wording.printable(f"<GEMM profile {self.name}{types}>")


def _with_interval(found: pd.DataFrame) -> pd.DataFrame:
    low = found.seconds / np.exp(found.faster)
    high = found.seconds * np.exp(found.slower)
    ends = {"low": np.maximum(low, found.floor), "high": high}
    return found[["seconds"]].assign(**ends, outside=found.outside)


def runs_like(dtype: str, known: list[str]) -> str | None:
    """A known type with the same speed. All floats of 16 bits run alike, and so do those of 8."""
    width = element_bytes(dtype)
    floats = (name for name in known if "int" not in name + dtype and width in (1, 2))
    return next((name for name in floats if (element_bytes(name) or 2) == width), None)


# The bundled GPUs


def profile(name: str | os.PathLike[str]) -> Profile:
    """Open a bundled GPU's profile, or a saved model.

    Parameters
    ----------
    name : str or path
        One of `profiles`, such as "h100", or a file from ``analysis-utils fit`` or ``model.save``.

    Returns
    -------
    Profile
        With ``predict``, ``dtypes``, ``source``, ``measured`` and ``borrowed``.

    Examples
    --------
    >>> gemm.profile("h100").dtypes
    ['bfloat16', 'fp8', 'fp8_block']
    """
    if os.path.isfile(name):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return load(Path(name))
    plain = _hyphenated(str(name))
    if plain.startswith("nvidia-") and (found := for_device(plain)):
        return found
    if plain not in _names():
        known = wording.listing(_names(), "or", limit=20)
        raise InputError(
            f"{name}: is neither a file nor a known GPU. Choose {known}, or make a profile of your "
            "own with analysis-utils fit."
        )
    return _bundled(plain)


def for_device(device: str) -> Profile | None:
    """A device's full name holds the short one, as "NVIDIA H100 80GB HBM3" does."""
    words = f"-{_hyphenated(device)}-"
    is_slower_variant = re.search(r"pcie|nvl|mig|40gb|max-q|grid|-\d+[abcq]-", words)  # or a slice
    known = (_bundled(name) for name in _names() if f"-{name}-" in words)
    return None if is_slower_variant else next(known, None)


def profiles() -> pd.DataFrame:
    """A row for each bundled GPU: its `name`, `device`, `dtypes`, `source`, what was `measured` on
    it, and what is `borrowed` from another.
    """
    rows = [
        {
            "name": bundled.name,
            "device": bundled.parts[0].labels["device"],
            "dtypes": ", ".join(bundled.dtypes),
            "source": bundled.source,
            "measured": bundled.measured,
            "borrowed": "; ".join(f"{what}: {gpu}" for what, gpu in bundled.borrowed.items()),
        }
        for bundled in map(_bundled, _names())
    ]
    return pd.DataFrame(rows)


def _hyphenated(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())


def _names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.json"))


@cache
def _bundled(name: str) -> Profile:
    fused_kernels = json.loads((FOLDER / "fused" / f"{name}.json").read_text(encoding="utf-8"))
    return replace(load(FOLDER / f"{name}.json"), **_fused(fused_kernels))


# A profile as versioned JSON. Opening one checks it, and never runs code from it.


def save(profile: Profile, path: str | os.PathLike[str]) -> None:
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "kind": _KIND,
        "name": profile.name,
    }
    content |= {"source": profile.source, "measured": profile.measured}
    content |= {"borrowed": profile.borrowed, "parts": list(map(_part_data, profile.parts))}
    content["checksum"] = _checksum(content)
    write_text(Path(path), json.dumps(content, separators=(",", ":"), allow_nan=False) + "\n")


def load(path: Path) -> Profile:
    source = read_source(path)
    content = json_text.load(source)
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise source.error("is not a GEMM profile. Make one with analysis-utils fit.")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise source.error(f"has format {version}, from a newer release. Upgrade analysis-utils.")
    try:
        if content.pop("checksum") != _checksum(content):
            raise ValueError("it no longer matches its checksum")
        name, credit, measured = (str(content[key]) for key in ("name", "source", "measured"))
        parts = [_part(data) for data in content["parts"]]
        return Profile(name, parts, credit, measured, dict(content["borrowed"]))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
        raise source.error(f"is damaged: {cause}. Fit the profile again.") from None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _rounded(values: Any) -> Any:
    return np.round(np.asarray(values, float), 6).tolist()


def _part_data(part: Part) -> dict[str, Any]:
    allowances = {
        name: _rounded(error) for name, error in vars(part.errors).items() if name != "shape"
    }
    return {
        "labels": part.labels,
        "costs": dict(zip(Costs._fields, _rounded(part.costs), strict=True)),
        "work_range": _rounded(part.work_range),
        "kernels": [
            asdict(kernel)
            | {"exponents": _rounded(kernel.exponents), "level": _rounded(kernel.level)}
            for kernel in part.kernels
        ],
        "kernel_by_class": part.kernel_by_class.ravel().tolist(),
        "misalignment": list(map(_surface_data, part.misalignment)),
        "correction": list(map(_surface_data, part.correction)),
        "errors": allowances | {"shape": _surface_data(part.errors.shape)},
        "regions": _rounded(part.regions),
        "least_alignment": part.least_alignment,
    }


def as_saved(part: Part) -> Part:
    """As it is after saving and opening, which rounds its coefficients."""
    return _part(_part_data(part))


def _part(data: dict[str, Any]) -> Part:
    if "kernel" in data:  # format 1 has one kernel for all shapes
        data = data | {"kernels": [data["kernel"]], "kernel_by_class": np.zeros(CLASSES)}
    return Part(
        {name: str(data["labels"][name]) for name in LABELS},
        Costs(**data["costs"]),
        tuple(data["work_range"]),
        [Kernel(**kernel) for kernel in data["kernels"]],
        np.array(data["kernel_by_class"], int).reshape(CLASSES),
        list(map(_surface, data["misalignment"])),
        list(map(_surface, data["correction"])),
        Errors(**data["errors"] | {"shape": _surface(data["errors"]["shape"])}),
        np.array(data["regions"], float).reshape(-1, 2, 4),
        tuple(data["least_alignment"]),
    )


def _roofline_data(fit: Roofline) -> dict[str, Any]:
    numbers = {name: _rounded(getattr(fit, name)) for name in ("launch", "flop", "byte", "margin")}
    surfaces = list(map(_surface_data, fit.correction))
    return numbers | {"correction": surfaces, "head_sizes": list(fit.head_sizes)}


def save_fused(profile: Profile) -> None:
    """What only a bundled profile has is kept in a file of its own."""
    assert profile.limits and profile.head_steps
    steps = asdict(profile.head_steps) | {"compiled": list(profile.head_steps.compiled.items())}
    content = {
        "limits": asdict(profile.limits),
        "attention": {name: _roofline_data(fit) for name, fit in profile.attention.items()},
        "head_steps": steps,
        "experts": {name: _roofline_data(fit) for name, fit in profile.experts.items()},
    }
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    write_text(FOLDER / "fused" / f"{profile.name}.json", text + "\n")


def _fused(data: dict[str, Any]) -> dict[str, Any]:
    def roofline(fit: dict[str, Any]) -> Roofline:
        surfaces, sizes = list(map(_surface, fit["correction"])), tuple(fit["head_sizes"])
        return Roofline(fit["launch"], fit["flop"], fit["byte"], surfaces, fit["margin"], sizes)

    steps = data["head_steps"] | {"compiled": dict(data["head_steps"]["compiled"])}
    return {
        "limits": Limits(**data["limits"]),
        "attention": {name: roofline(fit) for name, fit in data["attention"].items()},
        "head_steps": HeadSteps(**steps),
        "experts": {name: roofline(fit) for name, fit in data["experts"].items()},
    }


def _surface_data(surface: Surface) -> dict[str, Any]:
    """The values are whole numbers of `STEP`, which keeps the file small."""
    knots = [[name, _rounded(places)] for name, places in surface.knots.items()]
    return {"knots": knots, "steps": np.round(surface.values / STEP).astype(int).ravel().tolist()}


def _surface(data: dict[str, Any]) -> Surface:
    knots = {name: np.array(places, float) for name, places in data["knots"]}
    if unknown := set(knots) - {*FEATURES, *fused.FEATURES}:
        raise ValueError(f"there is no feature {unknown.pop()}")
    values = STEP * np.array(data["steps"], float)
    return Surface(knots, values.reshape([len(places) for places in knots.values()]))
