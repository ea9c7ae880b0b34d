"""What is known of accelerators by name, and whether one meets a request."""

from __future__ import annotations

import re

from skyhop.spec.types import Accelerator

# Memory of one device in GB, as its maker sells it. A bare name stands for the smallest common model.
_DEVICES: dict[str, dict[str, float | None]] = {
    "NVIDIA": {
        "A2": 16, "A10": 24, "A10G": 24, "A16": 16, "A30": 24, "A40": 48,
        "A100": 40, "A100-80GB": 80, "A100-80GB-SXM": 80,
        "A4000": 16, "A5000": 24, "A6000": 48,
        "B100": 192, "B200": 180, "B300": 288, "GB200": 186, "GB300": 288, "GH200": 96,
        "H100": 80, "H100-80GB": 80, "H100-MEGA": 80, "H100-NVL": 94, "H100-SXM": 80,
        "H200": 141, "H200-SXM": 141,
        "K80": 12, "L4": 24, "L40": 48, "L40S": 48, "M60": 8, "M4000": 8,
        "P4": 8, "P40": 24, "P100": 16, "P4000": 8,
        "RTX3060": 12, "RTX3070": 8, "RTX3080": 10, "RTX3090": 24, "RTX4080": 16, "RTX4090": 24,
        "RTX5090": 32, "RTX4000-Ada": 20, "RTX6000": 24, "RTX6000-Ada": 48, "RTXPRO6000": 96,
        "RTXA4000": 16, "RTXA4500": 20, "RTXA5000": 24, "RTXA6000": 48,
        "T4": 16, "T4g": 16, "V100": 16, "V100-32GB": 32,
    },
    "AMD": {
        "MI210": 64, "MI250": 128, "MI250X": 128, "MI300": 192, "MI300X": 192, "MI325X": 256, "MI355X": 288,
        "Radeon MI25": 16, "Radeon Pro V520": 8,
    },
    "AWS": {"Inferentia": 8, "Inferentia2": 32, "Trainium": 32, "Trainium2": 96},
    "Intel": {"Gaudi HL-205": 32, "Gaudi2": 96, "Gaudi3": 128},
    "Google": {},
}  # fmt: skip
MAKERS = tuple(_DEVICES)

_KNOWN = {
    name.lower(): (name, made_by, gb) for made_by, all_ in _DEVICES.items() for name, gb in all_.items()
}
# Longer names come before the shorter ones that they contain.
_MODELS = [
    "GB300", "GB200", "B300", "B200", "B100", "GH200", "H200", "H100-MEGA", "H100-80GB", "H100", "A100-80GB",
    "A100", "A10G", "A10", "A16", "A30", "A40", "RTX6000-Ada", "L40S", "L40", "L4", "A6000", "A5000", "A4000",
    "V100-32GB", "V100", "P100", "P40", "P4000", "P4", "T4g", "T4", "K80", "M60",
    "MI355X", "MI325X", "MI300X", "MI250X", "MI250", "MI210",
]  # fmt: skip


def canonical_name(name: str) -> str:
    """`a100-80gb` becomes `A100-80GB`. TPU names are lower case. An unknown name stays as written."""
    lower = name.lower()
    if lower.startswith("tpu-"):
        return lower
    family = _family(name)
    return family[0] + name[len(family[0]) :].upper() if family and name.isascii() else name


def _family(name: str) -> tuple[str, str, float | None] | None:
    """The longest known name that `name` is, or starts with before a dash."""
    parts = name.lower().split("-", 4)
    for count in range(len(parts), 0, -1):
        if known := _KNOWN.get("-".join(parts[:count])):
            return known
    return None


def device_memory_gb(name: str) -> float | None:
    """The memory of one device, from a suffix such as `-80GB` or else from the model. None if unknown."""
    if sizes := re.findall(r"[-.]([0-9]{1,4})gb?(?![^-])", name.lower()):
        return float(sizes[-1])  # the last, since a MIG slice is named after its whole card
    family = _family(name)
    return family[2] if family else None


def maker(name: str) -> str | None:
    """`NVIDIA`, `AMD`, `Google`, `AWS` or `Intel`. None if unknown."""
    if family := _family(name):
        return family[1]
    lower = name.lower()
    if lower.startswith("tpu-"):
        return "Google"
    if lower.startswith(("nvidia", "rtx", "gtx", "tesla", "quadro")):
        return "NVIDIA"
    return "AMD" if re.match(r"amd|radeon|mi[0-9]", lower) else None


def satisfies(wanted: Accelerator, offered_name: str) -> bool:
    """Whether devices of this name meet the request. The caller checks their number."""
    if wanted.maker is not None and wanted.maker.lower() != (maker(offered_name) or "").lower():
        return False
    offered_gb = device_memory_gb(offered_name)
    if wanted.memory is not None:
        if offered_gb is None or offered_gb < wanted.memory.value:
            return False
        if offered_gb > wanted.memory.value and not wanted.memory.at_least:
            return False
    if wanted.name is None:
        return True
    asked, offered = wanted.name.lower(), offered_name.lower()
    if asked == offered:
        return True
    if not (asked.startswith(f"{offered}-") or offered.startswith(f"{asked}-")):
        return False
    wanted_gb = device_memory_gb(asked)
    return wanted_gb is None or offered_gb is None or wanted_gb <= offered_gb


def product_name(product: str) -> str:
    """The canonical name of a device as its driver calls it, such as `NVIDIA A100-SXM4-80GB`."""
    text = re.sub(r"[^A-Z0-9.]+", "-", product.upper()).strip("-")
    text = re.sub(r"\bRTX-(?=\d)", "RTX", re.sub(r"^(NVIDIA-|AMD-|TESLA-|GEFORCE-|INSTINCT-)+", "", text))
    words = text.split("-")
    model = next((name for name in _MODELS if set(name.upper().split("-")) <= set(words)), None)
    if model and (part := re.search(r"-(MIG-.+)", text)):  # a slice must not pass for the whole card
        return f"{model.split('-')[0]}-{part[1]}"
    return model or text


def describe(wanted: Accelerator) -> str:
    if wanted.name is None and wanted.memory is not None:
        return f"{wanted.memory.value:g}GB{'+' if wanted.memory.at_least else ''}:{wanted.count:g}"
    return f"{wanted.name}:{wanted.count:g}"
