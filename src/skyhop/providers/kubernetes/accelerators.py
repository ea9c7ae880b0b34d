"""The label schemes by which clusters name their accelerators, read and written."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from skyhop.spec.accelerators import canonical_name, maker, product_name
from skyhop.spec.errors import InvalidRequest

NVIDIA, AMD, TPU, NEURON = "nvidia.com/gpu", "amd.com/gpu", "google.com/tpu", "aws.amazon.com/neuron"
OWN_LABEL = "skypilot.co/accelerator"  # the key that SkyPilot reads, so one labelling serves both
TPU_LABEL, TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"


class AcceleratorRequest(Struct, frozen=True, omit_defaults=True):
    """How a pod asks for accelerators."""

    resource: str
    labels: dict[str, list[str]] = {}  # a node needs any one of these
    chips: int = 1  # devices for each one that the task counts: tpu-v6e-8 is one of eight
    topology: str | None = None


# Products as GPU Feature Discovery writes them, for when the nodes cannot be listed.
_PRODUCTS = [
    "NVIDIA-GB300", "NVIDIA-GB200", "NVIDIA-B200", "NVIDIA-GH200-480GB", "NVIDIA-H200", "NVIDIA-H200-NVL",
    "NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL", "NVIDIA-A100-SXM4-80GB",
    "NVIDIA-A100-80GB-PCIe", "NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB", "NVIDIA-RTX-A6000",
    "NVIDIA-RTX-A5000", "NVIDIA-RTX-A4000", "NVIDIA-RTX-6000-Ada-Generation", "NVIDIA-GeForce-RTX-3090",
    "NVIDIA-GeForce-RTX-4090", "NVIDIA-GeForce-RTX-5090", "Tesla-V100-SXM2-16GB", "Tesla-V100-PCIE-16GB",
    "Tesla-V100-SXM2-32GB", "Tesla-V100-PCIE-32GB", "Tesla-P100-PCIE-16GB", "Tesla-T4", "Tesla-P40",
    "Tesla-P4",
]  # fmt: skip


def _read_gke(value: str) -> str:
    name = re.sub(r"^(nvidia-tesla-|nvidia-|amd-)", "", value).upper()
    return {"H100-80GB": "H100", "H200-141GB": "H200", "H100-MEGA-80GB": "H100-MEGA"}.get(name, name)


def _write_gke(name: str) -> list[str]:
    lower = name.lower()
    if maker(name) == "AMD":
        return [lower if lower.startswith("amd-") else f"amd-{lower}"]
    if lower in ("k80", "p4", "p100", "v100", "t4", "a100") or lower.endswith("-vws"):
        return [f"nvidia-tesla-{lower}"]
    return [f"nvidia-{lower}" + {"h100": "-80gb", "h100-mega": "-80gb", "h200": "-141gb"}.get(lower, "")]


def _write_product(name: str) -> list[str]:
    fitting = {name, "H100-80GB"} if name == "H100" else {name}
    return [*(product for product in _PRODUCTS if product_name(product) in fitting), f"NVIDIA-{name}"]


class LabelScheme(NamedTuple):
    key: str
    read: Callable[[str], str]
    write: Callable[[str], list[str]]
    autoscaler: str | None = None


def _lower(name: str) -> list[str]:
    return [name.lower()]


def _upper(name: str) -> list[str]:
    return [name.upper(), *(["H100_NVLINK_80GB"] if name == "H100" else [])]


# Each node is read by the first of these that it carries.
SCHEMES = (
    LabelScheme(OWN_LABEL, str.upper, _lower, "generic"),
    LabelScheme("cloud.google.com/gke-accelerator", _read_gke, _write_gke, "gke"),
    LabelScheme(TPU_LABEL, str.lower, lambda _: []),
    LabelScheme("karpenter.k8s.aws/instance-gpu-name", str.upper, _lower, "karpenter"),
    LabelScheme("karpenter.k8s.aws/instance-accelerator-name", str.upper, _lower, "karpenter"),
    LabelScheme("nvidia.com/gpu.product", product_name, _write_product),
    LabelScheme(
        "gpu.nvidia.com/class", lambda v: "H100" if v == "H100_NVLINK_80GB" else v, _upper, "coreweave"
    ),
    LabelScheme("nebius.com/gpu-name", str.upper, lambda name: [name.upper()], "nebius"),
    LabelScheme("amd.com/gpu.product-name", product_name, lambda _: []),
)


class AcceleratorLabel(NamedTuple):
    name: str  # canonical
    key: str
    value: str


def read_labels(labels: Mapping[str, str]) -> AcceleratorLabel | None:
    for scheme in SCHEMES:
        if value := labels.get(scheme.key):
            return AcceleratorLabel(canonical_name(scheme.read(value)), scheme.key, value)
    return None


def resource_keys(env: Mapping[str, str]) -> tuple[str, ...]:
    """The extended resources that count accelerators. A node is read by the first that it has."""
    custom = env.get("CUSTOM_GPU_RESOURCE_KEY")
    return (*((custom,) if custom else (AMD, NVIDIA)), TPU, NEURON)


_TPU_FAMILIES = {
    "v4": "tpu-v4-podslice",
    "v5lite": "tpu-v5-lite-device",
    "v5litepod": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}


def tpu_alias(label: str, chips: int) -> str | None:
    """Google Cloud's name for a slice, such as `tpu-v6e-8`."""
    return next((f"tpu-{family}-{chips}" for family, known in _TPU_FAMILIES.items() if known == label), None)


def _guess_tpu(name: str, count: int) -> AcceleratorRequest:
    match = re.fullmatch(r"tpu-(\w+)-(\d+)", name)
    label, chips = name, 1
    if match and match[1] in _TPU_FAMILIES:
        label, chips = _TPU_FAMILIES[match[1]], int(match[2])
    cubic = label in (_TPU_FAMILIES["v4"], _TPU_FAMILIES["v5p"])
    topologies = {4: "2x2x1"} if cubic else {1: "1x1", 4: "2x2", 8: "2x4"}
    if chips * count not in topologies:
        sizes = " or ".join(map(str, topologies))
        raise InvalidRequest(
            f"Kubernetes runs TPU slices of one host only, and {chips * count} chips of {label} are not.",
            hint=f"Ask for {sizes}.",
        )
    return AcceleratorRequest(TPU, {TPU_LABEL: [label]}, chips, topologies[chips * count])


def guess_request(
    name: str | None, count: int, autoscaler: str | None, env: Mapping[str, str]
) -> AcceleratorRequest:
    """The request for nodes that cannot be listed: by the autoscaler's label scheme, or else by all."""
    made_by = maker(name) if name else None
    if name and made_by == "Google":
        return _guess_tpu(name, count)
    gpu_key = env.get("CUSTOM_GPU_RESOURCE_KEY") or (AMD if made_by == "AMD" else NVIDIA)
    unused = f"karpenter.k8s.aws/instance-{'gpu' if made_by == 'AWS' else 'accelerator'}-name"
    schemes = (each for each in SCHEMES if autoscaler in (None, each.autoscaler) and each.key != unused)
    labels = merge_labels((scheme.key, scheme.write(name)) for scheme in schemes) if name else {}
    return AcceleratorRequest(NEURON if made_by == "AWS" else gpu_key, labels)


def merge_labels(pairs: Iterable[tuple[str, Iterable[str]]]) -> dict[str, list[str]]:
    merged: dict[str, set[str]] = {}
    for key, values in pairs:
        for value in values:
            merged.setdefault(key, set()).add(value.replace(" ", "-"))
    return {key: sorted(values) for key, values in sorted(merged.items())}
