"""What the end-to-end tests put on the cluster."""

SMALL = {"infra": "k8s", "cpus": 0.02, "memory": 0.1}


def thing(kind, name, api_version="v1", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def launch(sky, name, *flags, code=0, resources=None, **task):
    file = sky.task(f"{name}.yaml", resources=SMALL | (resources or {}), **task)
    return sky.run("launch", "-y", "-c", name, file, *flags, code=code)


def add_storage(kube):
    """A storage class with one volume, which is the folder `disk`."""
    folder = kube.folder / "disk"
    folder.mkdir()
    folder.chmod(0o777)
    spec = {
        "storageClassName": kube.name,
        "capacity": {"storage": "2Gi"},
        "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
        "hostPath": {"path": str(folder)},
    }
    kube.apply(
        thing("StorageClass", kube.name, "storage.k8s.io/v1", provisioner="kubernetes.io/no-provisioner"),
        thing("PersistentVolume", kube.name, spec=spec),
    )
    return kube.name
