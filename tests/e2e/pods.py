"""Looking at a cluster's pods, and into them, behind skyhop's back."""


def pods(namespace, cluster):
    """By role: head, worker1..."""
    found = namespace.get("pods")["items"]
    return {
        pod["metadata"]["name"].rpartition("-")[2]: pod
        for pod in found
        if pod["metadata"]["name"].startswith(f"{cluster}-")
    }


def objects(namespace, cluster):
    return [name for name in namespace.names() if f"/{cluster}-" in name]


def inside(namespace, pod, script, *, check=True):
    return namespace.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", script, check=check)


def have_ended(namespace, cluster):
    return all(pod["status"]["phase"] == "Succeeded" for pod in pods(namespace, cluster).values())


def pod_config(**spec):
    return {"kubernetes": {"pod_config": {"spec": spec}}}
