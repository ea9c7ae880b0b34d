"""Azure Resource Manager and `az`, held to the routes and models of Microsoft's SDK."""

import base64
import json
import os
import ssl
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from tests.catalogs import machine, write_catalog
from tests.providers.clouds.checked import Checked, Refused, distilled
from tests.serving.driving import write_certificate

SUBSCRIPTION = "00000000-1111-2222-3333-444444444444"
_TOKEN = "eyJ0.token"
_SHARED = ("resourcegroups", "virtualnetworks")


@contextmanager
def token_service(folder, monkeypatch):
    """Entra ID on loopback, which knows the proof "good". It speaks TLS, as azure-identity demands."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())
            status, answer = 200, {"access_token": _TOKEN, "expires_in": 3599, "token_type": "Bearer"}
            if (form.get("client_assertion") or form["client_secret"]) != ["good"]:
                cause = "AADSTS700211: No match.\r\nTrace ID"
                status, answer = 401, {"error": "invalid_client", "error_description": cause}
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", len(body := json.dumps(answer).encode()))
            self.end_headers()
            self.wfile.write(body)

    write_certificate(folder, "entra")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(folder / "entra.crt", folder / "entra.key")
    trusting = ssl.create_default_context(cafile=folder / "entra.crt")
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"https://localhost:{server.server_port}"
        server.shutdown()


def _error(status, code, message):
    return status, {"error": {"code": code, "message": message}}


def _kind(resource_id):
    return resource_id.split("/")[-2].lower()


def _with_group_in_capitals(resource_id):
    parts = resource_id.split("/")
    return "/".join([*parts[:4], parts[4].upper(), *parts[5:]])


def _references(value):
    if isinstance(value, dict):
        yield from [value["id"].lower()] if "id" in value else []
        yield from _references(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _references(item)


class FakeAzure(Checked):
    everywhere = ("$skiptoken",)
    verbs = {"virtual_machines_create_or_update": "create", "virtual_machines_list_all": "list"}  # noqa: RUF012

    def __init__(self, *args, **kwargs):
        self.reference = distilled("azure")
        self.objects = {}  # by id in lower case
        self.deallocated = set()
        self._vms, self._links, self._operations = {}, {}, {}
        super().__init__(*args, **kwargs)

    def env(self, folder):
        """As after `az cloud register`, `az cloud set` and `az login`."""
        (home := Path(folder) / "azure").mkdir(parents=True, exist_ok=True)
        profile = {"subscriptions": [{"id": SUBSCRIPTION, "isDefault": True, "environmentName": "Lab"}]}
        (home / "azureProfile.json").write_text(json.dumps(profile), "utf-8-sig")
        (home / "config").write_text("[cloud]\nname = Lab\n")
        (home / "clouds.config").write_text(f"[Lab]\nendpoint_resource_manager = {self.url}/\n")
        answer = json.dumps({"accessToken": _TOKEN, "expires_on": 4102444800, "tokenType": "Bearer"})
        (home / "az").write_text(
            f'#!/bin/sh\n[ "$1 $2" = "account get-access-token" ] && echo \'{answer}\'\n'
        )
        (home / "az").chmod(0o755)
        rows = [machine("Standard_D8s_v6", region, 0.4, spot=0.08) for region in ("eastus", "westeurope")]
        rows += [machine("Standard_NC8as_T4_v3", "eastus", 0.75, spot=0.2, gpus="T4:1", gpu_memory=16)]
        env = {"AZURE_CONFIG_DIR": str(home), "PATH": f"{home}{os.pathsep}{os.environ['PATH']}"}
        return env | write_catalog(Path(folder) / "catalogs", "azure", *rows)

    def machines(self):
        return list(self._vms.values())

    def _preempt(self, vm):
        key = next(key for key, it in self._vms.items() if it is vm)
        if self.objects[key]["properties"].get("evictionPolicy") == "Deallocate":
            vm.power_off()
            self.deallocated.add(key)
        else:
            self._remove(key)

    def open_ports(self):
        rules = [
            it for group in self.all("networkSecurityGroups") for it in group["properties"]["securityRules"]
        ]
        return {
            port
            for rule in (it["properties"] for it in rules)
            if {rule.get("sourceAddressPrefix"), *rule.get("sourceAddressPrefixes", [])} & {"*", "0.0.0.0/0"}
            for ports in rule["destinationPortRanges"]
            for port in range(int(ports.split("-")[0]), int(ports.split("-")[-1]) + 1)
        }

    def leftovers(self):
        return [*(key for key in self.objects if _kind(key) not in _SHARED), *self.violations]

    def all(self, kind):
        return [it for key, it in self.objects.items() if _kind(key) == kind.lower()]

    def refusal(self, kind):
        quota = (
            "Operation could not be completed as it results in exceeding approved Total Regional Cores quota."
        )
        return {
            "auth": _error(
                403, "AuthorizationFailed", "The client does not have authorization to perform action"
            ),
            "throttle": (*_error(429, "TooManyRequests", "Too many requests."), {"Retry-After": "0"}),
            "quota": _error(409, "OperationNotAllowed", quota),
            "capacity": _error(409, "SkuNotAvailable", "The requested VM size is currently not available."),
        }[kind]

    def malformed(self, complaint):
        return _error(400, "InvalidRequestContent", complaint)

    def handle(self, request):
        if request.path in self._operations:
            return 200, {"status": next(self._operations[request.path], "Succeeded")}
        return super().handle(request)

    def authenticate(self, request):
        if request.headers.get("authorization") != f"Bearer {_TOKEN}":
            raise Refused(*_error(401, "InvalidAuthenticationToken", "The access token is invalid."))
        if not request.path.startswith(f"/subscriptions/{SUBSCRIPTION}/"):
            raise Refused(*_error(404, "SubscriptionNotFound", "The subscription could not be found."))

    def _slowly(self, status, body=b""):
        path = f"/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Network/operations/{uuid.uuid4()}"
        self._operations[path] = iter(["InProgress"])
        return status, body, {"Azure-AsyncOperation": f"{self.url}{path}?api-version=2024-05-01"}

    def _find(self, path):
        if path.lower() not in self.objects:
            raise Refused(*_error(404, "ResourceNotFound", f"The Resource '{path}' was not found."))
        return self.objects[path.lower()]

    def _get(self, request, *_):
        return self._find(request.path)

    def _list(self, request, *_):
        listed = self.all(request.path.rpartition("/")[2])
        listed = [
            it for it in listed if "vmId" not in it["properties"] or self.is_listed(it["properties"]["vmId"])
        ]
        if "/Microsoft.Compute/" in request.path:
            listed = [it | {"id": _with_group_in_capitals(it["id"])} for it in listed]
        items, token = self.page(listed, request.query.get("$skiptoken"))
        link = f"{self.url}{request.path}?api-version={request.query['api-version']}&%24skiptoken={token}"
        return {"value": items} | ({"nextLink": link} if token else {})

    def _put(self, request, *_):
        body, path = request.json, request.path
        if _kind(path) != "resourcegroups":
            self._find(path.partition("/providers/")[0])
        for reference in _references({**body.get("properties", {}), "storageProfile": None}):
            if reference.partition("/subnets/")[0] not in self.objects:
                raise Refused(
                    *_error(400, "InvalidResourceReference", f"Resource {reference} was not found.")
                )
        for subnet in body.get("properties", {}).get("subnets", []):
            subnet["id"] = f"{path}/subnets/{subnet['name']}"
        self.objects[path.lower()] = made = body | {"id": path, "name": path.rpartition("/")[2]}
        return self._slowly(201, made) if "Microsoft.Network" in path else (201, made)

    def _delete(self, request, *_):
        if (key := request.path.lower()) not in self.objects:
            return 204, b""
        for other in self.objects.values():
            if key in _references(other.get("properties", {})):
                code = {
                    "networkinterfaces": "NicInUse",
                    "publicipaddresses": "PublicIPAddressCannotBeDeleted",
                }
                return _error(400, code.get(_kind(key), "InUseCannotBeDeleted"), f"{other['id']} uses it.")
        self._remove(key)
        return self._slowly(202)

    def _remove(self, key):
        """Also what it holds with the option to delete."""
        properties = self.objects.pop(key)["properties"]
        if key in self._vms:
            self._vms.pop(key).destroy()
        held = [it["properties"].get("publicIPAddress") for it in properties.get("ipConfigurations", [])]
        held += properties.get("networkProfile", {}).get("networkInterfaces", [])
        if disk := properties.get("storageProfile", {}).get("osDisk"):
            held.append({"id": disk["managedDisk"]["id"], "properties": disk})
        for each in filter(None, held):
            if each.get("properties", {}).get("deleteOption") == "Delete":
                self._remove(each["id"].lower())

    resource_groups_get = virtual_networks_get = virtual_machines_get = _get
    resource_groups_create_or_update = virtual_networks_create_or_update = _put
    network_security_groups_create_or_update = network_interfaces_create_or_update = _put
    public_ip_addresses_create_or_update = proximity_placement_groups_create_or_update = _put
    virtual_machines_list_all = virtual_networks_list_all = network_security_groups_list_all = _list
    network_interfaces_list_all = public_ip_addresses_list_all = disks_list = _list
    proximity_placement_groups_list_by_subscription = _list
    virtual_machines_delete = network_security_groups_delete = network_interfaces_delete = _delete
    public_ip_addresses_delete = disks_delete = proximity_placement_groups_delete = _delete

    def providers_get(self, request, *_):
        kinds = [{"resourceType": "virtualMachines", "locations": ["East US", "West Europe"]}]
        return {"registrationState": "Registered", "resourceTypes": kinds}

    def virtual_machines_create_or_update(self, request, subscription, group, name):
        if (key := request.path.lower()) in self.objects:
            return self.objects[key]
        made = self._put(request)[1]
        properties = made["properties"]
        properties["vmId"] = str(uuid.uuid4())
        disk_id = f"{request.path.partition('/virtualMachines/')[0]}/disks/{name}_OsDisk_1"
        properties["storageProfile"]["osDisk"]["managedDisk"]["id"] = disk_id
        self.objects[disk_id.lower()] = made | {"id": disk_id, "properties": {}}
        if self.take("allocation"):
            return self._slowly(201, made)
        link = self._find(properties["networkProfile"]["networkInterfaces"][0]["id"])
        link = link["properties"]["ipConfigurations"][0]["properties"]
        system = properties["osProfile"]
        self._vms[key] = vm = self.vms.create(
            base64.b64decode(system.pop("customData")).decode(),
            user=system["adminUsername"],
            authorized_key=system["linuxConfiguration"]["ssh"]["publicKeys"][0]["keyData"],
            public="publicIPAddress" in link,
            gpus=int("_NC" in properties["hardwareProfile"]["vmSize"]),
        )
        self.deallocated.discard(key)
        link["privateIPAddress"] = vm.private_ip
        self._links[key] = link
        self._publish(key)
        return self._slowly(201, made)

    def _publish(self, key):
        if address := self._links[key].get("publicIPAddress"):
            self._find(address["id"])["properties"]["ipAddress"] = self._vms[key].public_ip

    def _machine(self, request):
        key = self._find(request.path.rpartition("/")[0])["id"].lower()
        return key, self._vms.get(key)

    def virtual_machines_instance_view(self, request, *_):
        key, vm = self._machine(request)
        if vm is None:
            message = "Allocation failed. We do not have sufficient capacity for the requested VM size."
            failed = {"code": "ProvisioningState/failed/AllocationFailed", "message": message}
            return {"statuses": [failed, {"code": "PowerState/stopped"}]}
        power = "running" if vm.is_on else "deallocated" if key in self.deallocated else "stopped"
        return {"statuses": [{"code": "ProvisioningState/succeeded"}, {"code": f"PowerState/{power}"}]}

    def virtual_machines_deallocate(self, request, *_):
        key, vm = self._machine(request)
        vm.power_off()
        self.deallocated.add(key)
        return self._slowly(202)

    def virtual_machines_start(self, request, *_):
        key, vm = self._machine(request)
        self.deallocated.discard(key)
        vm.power_on()
        self._publish(key)
        return self._slowly(202)
