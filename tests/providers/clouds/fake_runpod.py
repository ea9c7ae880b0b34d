"""RunPod's REST API, version 2, from its reference. A pod's ports are mapped to others, as they are there."""

import re
import secrets
import socket
import tempfile
import threading
from contextlib import suppress

import jsonschema

from tests.catalogs import machine, write_catalog
from tests.stand_in import StandIn

KEY = "rpa_STANDIN"


def _object(required, **properties):
    return {"type": "object", "required": required, "properties": properties, "additionalProperties": False}


def _whole(least, most=2**31):
    return {"type": "integer", "minimum": least, "maximum": most}


_TEXT = {"type": "string", "minLength": 1}
_TEXTS = {"type": "array", "items": _TEXT}
_BODIES = {
    "pods": _object(
        ["name", "image"],
        name=_TEXT,
        image=_TEXT,
        entrypoint=_TEXTS,
        cmd=_TEXTS,
        disk=_whole(1),
        ports={"type": "array", "items": {"type": "string", "pattern": r"^\d+/(tcp|http)$"}},
        env={"type": "object", "additionalProperties": {"type": "string"}},
        registry={"type": ["string", "null"]},
        cloud={"enum": ["SECURE", "COMMUNITY"]},
        dataCenterIds=_TEXTS,
        gpu=_object(["id"], id=_TEXT, count=_whole(1)),
        cpu=_object(["id", "vcpuCount"], id=_TEXT, vcpuCount=_whole(2)),
        mounts=_object(
            [],
            persistent=_object(["size", "path"], size=_whole(10), path=_TEXT),
            network={
                "type": "array",
                "maxItems": 4,
                "items": _object(["volumeId", "path"], volumeId=_TEXT, path=_TEXT),
            },
        ),
    ),
    "network-volumes": _object(
        ["name", "size", "dataCenter"], name=_TEXT, size=_whole(10, 4096), dataCenter=_TEXT
    ),
    "registries": _object(["name", "username", "password"], name=_TEXT, username=_TEXT, password=_TEXT),
}
_LISTS = {"pods": "pods", "network-volumes": "networkVolumes", "registries": "registries"}
_NO_MACHINE = "There are no longer any instances available with the requested specifications."


def problem(status, detail, **more):
    return (
        status,
        {"title": "Error", "status": status, "detail": detail, **more},
        {"Content-Type": "application/problem+json"},
    )


class _Mapping:
    """A port on loopback that leads to one of a pod's."""

    def __init__(self, address):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[address], daemon=True).start()

    def _accept(self, address):
        with suppress(OSError), self._listener:
            while True:
                threading.Thread(
                    target=self._join, args=[self._listener.accept()[0], address], daemon=True
                ).start()

    def _join(self, outer, address):
        with suppress(OSError), outer, socket.create_connection(address) as inner:
            for end in (outer, inner):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy, args=[outer, inner], daemon=True).start()
            self._copy(inner, outer)

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


class FakeRunPod(StandIn):
    def __init__(self, vms=None):
        super().__init__(vms)
        self.key = KEY
        self.made = {kind: {} for kind in _BODIES}  # the bodies, by id
        self._vms, self._mappings, self._folders = {}, {}, {}

    def env(self, folder):
        prices = write_catalog(
            folder / "catalogs",
            "runpod",
            machine("NVIDIA L4", "CA", 0.2, gpus="L4:1"),
            machine("NVIDIA L4", "EU-RO-1", 0.43, spot=0.22, gpus="L4:1"),
            machine("cpu3c-2-4", "EU-RO-1", 0.06, cpus=2, memory=4, disk_size=20, flags="runpod-cpu"),
        )
        return prices | {"RUNPOD_API_KEY": KEY, "RUNPOD_API_BASE_URL": self.url}

    def verb(self, request):
        verb = f"{request.method} {request.path}"
        return {"POST /v2/pods": "create", "GET /v2/pods": "list"}.get(verb, verb)

    def refusal(self, kind):
        if kind == "throttle":
            return *problem(429, "rate limit exceeded for the minute window"), {"Retry-After": "0"}
        status, detail = {
            "capacity": (400, _NO_MACHINE),
            "quota": (402, "Insufficient balance"),
            "auth": (401, "invalid key"),
        }[kind]
        return problem(status, detail)

    def handle(self, request):
        if request.headers["Authorization"] == "Bearer rpa_ANOTHERS":  # of an account that has nothing
            assert request.method == "GET"
            return 200, {name: [] for name in _LISTS.values()}
        if request.headers["Authorization"] != f"Bearer {self.key}":
            return self.refusal("auth")
        self._note_removals()
        kind, id_, action = re.fullmatch(r"/v2/([^/]+)(?:/([^/]+))?(/action)?", request.path).groups()
        if id_ is None:
            return (
                self._list(kind, request.query) if request.method == "GET" else self._make(kind, request.json)
            )
        if id_ not in self.made[kind]:
            return problem(404, "resource not found")
        if action:
            return self._change(id_, request.json["action"])
        if request.method == "GET":
            return 200, self._show(kind, id_, in_full=True)
        self._remove(kind, id_)
        return 204, None

    def _list(self, kind, query):
        start, size = int(query.get("cursor", 0)), min(self.page_size, int(query.get("limit", 1000)))
        page = [*self.made[kind]][start : start + size]
        more = start + size < len(self.made[kind])
        shown = [self._show(kind, id_) for id_ in page if kind != "pods" or self.is_listed(id_)]
        return 200, {
            _LISTS[kind]: shown,
            "pagination": {"hasNextPage": more, "nextCursor": str(start + size) if more else None},
        }

    def _make(self, kind, body):
        if errors := [
            each.message for each in jsonschema.Draft202012Validator(_BODIES[kind]).iter_errors(body)
        ]:
            return problem(422, "Request validation failed.", errors=errors)
        if kind == "pods" and (broken := self._broken_rule(body)):
            return problem(400, broken)
        id_ = secrets.token_hex(7)
        self.made[kind][id_] = body
        if kind == "pods":
            self._run(id_, body)
        return 201, self._show(kind, id_)

    def _broken_rule(self, pod):
        mounts = pod.get("mounts", {})
        if ("gpu" in pod) == ("cpu" in pod) or (
            "persistent" in mounts and ("cpu" in pod or "network" in mounts)
        ):
            return "fields that exclude each other"
        for mount in mounts.get("network", ()):
            if (
                self.made["network-volumes"].get(mount["volumeId"], {}).get("dataCenter")
                not in pod["dataCenterIds"]
            ):
                return "the volume is not in the pod's data center"
        return "no such registry" if pod.get("registry") not in (None, *self.made["registries"]) else None

    def _run(self, id_, pod):
        mounts, volume = pod.get("mounts", {}), ("", "")
        for mount in mounts.get("network") or [*mounts.values()]:
            key = mount.get("volumeId", id_)
            volume = self._folders.setdefault(key, tempfile.mkdtemp(dir=self.vms.folder)), mount["path"]
        env = {"FROM_IMAGE": pod["image"], "RUNPOD_POD_ID": id_, **pod.get("env", {})}
        command = [
            "env",
            *(f"{name}={value}" for name, value in env.items()),
            *pod["entrypoint"],
            *pod["cmd"],
        ]
        unprivileged = ["setpriv", "--bounding-set=-sys_admin"]
        self._vms[id_] = self.vms.create(command=[*unprivileged, *command], volume=volume)
        self._map(id_)

    def _map(self, id_):
        for mapping in self._mappings.pop(id_, {}).values():
            mapping.close()
        if vm := self._vms.get(id_):
            ports = (int(text.partition("/")[0]) for text in self.made["pods"][id_]["ports"])
            self._mappings[id_] = {port: _Mapping((vm.public_ip, port)) for port in ports}

    def _change(self, id_, action):
        vm = self._vms[id_]
        if action != ("stop" if vm.is_on else "start"):
            return problem(409, f"cannot {action} this pod")
        if vm.is_on:
            vm.power_off()
        else:
            vm.power_on()
            self._map(id_)
        return 200, self._show("pods", id_)

    def _show(self, kind, id_, *, in_full=False):
        body = {"id": id_, **self.made[kind][id_]}
        if kind != "pods":
            return {key: value for key, value in body.items() if key not in ("username", "password")}
        vm, mappings = self._vms[id_], self._mappings[id_].items()
        ports = [
            {"private": port, "public": it.port, "type": "tcp", "ip": "127.0.0.1"} for port, it in mappings
        ]
        return {"mounts": {}, **body} | {
            "status": "RUNNING" if vm.is_on else "EXITED",
            "dataCenterId": body["dataCenterIds"][0],
            "startedAt": f"2026-01-01T00:00:{vm.boots:02}Z",
            "runtime": {"ports": ports} if in_full and vm.is_on else None,
        }

    def _remove(self, kind, id_):
        del self.made[kind][id_]
        if kind == "pods":
            self._vms.pop(id_).destroy()
            self._map(id_)

    def _note_removals(self):
        for id_ in [id_ for id_, vm in self._vms.items() if vm.asked_to_go]:
            self._remove("pods", id_)

    def machines(self):
        with self.lock:
            self._note_removals()
            return [*self._vms.values()]

    def preempt(self, vm):
        """It sells no spot pods, but a host can fail."""
        with self.lock:
            self._remove("pods", next(id_ for id_, it in self._vms.items() if it is vm))

    def open_ports(self):
        with self.lock:
            return {port for mappings in self._mappings.values() for port in mappings}

    def leftovers(self):
        with self.lock:
            self._note_removals()
            return [f"{kind} {body['name']}" for kind, made in self.made.items() for body in made.values()]
