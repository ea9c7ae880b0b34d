"""Writes small price catalogs, in the format that gpuhunt publishes. The prices are made up."""

import csv
from pathlib import Path

COLUMNS = [
    "instance_name", "location", "price", "cpu", "memory", "gpu_count", "gpu_name", "gpu_memory", "spot",
    "disk_size", "gpu_vendor", "flags", "cpu_arch", "provider_data",
]  # fmt: skip


def machine(name, location, price, *, spot=None, cpus=8, memory=32, gpus=None, gpu_memory=24, **columns):
    """The rows of one machine. `gpus` is like "L4:1", `spot` is a price, and GCP's locations are zones."""
    gpu_name, _, count = (gpus or ":0").partition(":")
    row = {"instance_name": name, "location": location, "cpu": cpus, "memory": memory, "cpu_arch": "x86"}
    row |= {"gpu_count": count, "provider_data": "{}"}
    if gpus:
        row |= {"gpu_name": gpu_name, "gpu_memory": gpu_memory, "gpu_vendor": "nvidia"}
    prices = {False: price, True: spot}
    return [
        row | columns | {"price": it, "spot": is_spot} for is_spot, it in prices.items() if it is not None
    ]


def write_catalog(folder, cloud, *machines):
    """Returns the variables that make skyhop read it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{cloud}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(row for rows in machines for row in rows)
    return {"GPUHUNT_CATALOG_DIR": str(folder)}
