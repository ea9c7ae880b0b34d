"""The network that a region's clusters share, and each cluster's security group."""

from __future__ import annotations

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.oci.api import Json, OciApi
from skyhop.providers.vm import ssh_sources, uses_internal_ips
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.ports import port_bounds

_ANYWHERE = "0.0.0.0/0"
_RULES_A_CALL = 25


async def named_subnet(
    api: OciApi, plan: ClusterPlan, subnet_id: str | None, vcn_id: str | None
) -> Json | None:
    if subnet_id:
        subnets = [await api.call("GET", f"subnets/{subnet_id}")]
    elif vcn_id:
        compartment = (await api.call("GET", f"vcns/{vcn_id}"))["compartmentId"]
        subnets = await api.items("subnets", compartmentId=compartment, vcnId=vcn_id)
    else:
        return None
    zone = plan.choice.offer.zone or ""
    for subnet in subnets:
        is_here = (subnet.get("availabilityDomain") or zone).lower().endswith(zone.lower())
        if is_here and (uses_internal_ips(plan) or not subnet.get("prohibitPublicIpOnVnic")):
            return {"id": subnet["id"], "vcnId": subnet["vcnId"]}
    raise InvalidRequest(
        f"{subnet_id or vcn_id} has no public subnet for {zone}. Or set oci.use_internal_ips.",
        scope="zone",
    )


async def own_subnet(api: OciApi, compartment: str) -> Json:
    """It costs nothing, and stays. The subnet is made last, so that it stands for the whole."""
    named = {"compartmentId": compartment, "displayName": "skyhop"}
    vcn = await api.ensure("vcns", {**named, "cidrBlocks": ["10.77.0.0/16"], "dnsLabel": "skyhop"})
    named["vcnId"] = vcn["id"]
    if not await api.items("subnets", **named):
        gateway = await api.ensure("internetGateways", {**named, "isEnabled": True})
        route = {"destination": _ANYWHERE, "destinationType": "CIDR_BLOCK", "networkEntityId": gateway["id"]}
        await api.call("PUT", f"routeTables/{vcn['defaultRouteTableId']}", {"routeRules": [route]})
        # A new network's list lets everyone reach port 22. Only "packet too big" is left in.
        rules = {
            "ingressSecurityRules": [
                {"protocol": "1", "source": _ANYWHERE, "icmpOptions": {"type": 3, "code": 4}}
            ],
            "egressSecurityRules": [{"protocol": "all", "destination": _ANYWHERE}],
        }
        await api.call("PUT", f"securityLists/{vcn['defaultSecurityListId']}", rules)
    return await api.ensure("subnets", {**named, "cidrBlock": "10.77.0.0/16", "dnsLabel": "nodes"})


def rules_of(plan: ClusterPlan, group_id: str) -> list[Json]:
    openings = [("22", source) for source in ssh_sources(plan)]
    openings += [(ports, _ANYWHERE) for ports in plan.choice.resources.ports]
    rules: list[Json] = [
        {"direction": "EGRESS", "protocol": "all", "destinationType": "CIDR_BLOCK", "destination": _ANYWHERE},
        {
            "direction": "INGRESS",
            "protocol": "all",
            "sourceType": "NETWORK_SECURITY_GROUP",
            "source": group_id,
        },
    ]
    for ports, source in openings:
        first, last = port_bounds(ports)
        rule = {"direction": "INGRESS", "protocol": "6", "sourceType": "CIDR_BLOCK", "source": source}
        rules.append({**rule, "tcpOptions": {"destinationPortRange": {"min": first, "max": last}}})
    return rules


def _gist(rule: Json) -> tuple[object, ...]:
    bounds = (rule.get("tcpOptions") or {}).get("destinationPortRange") or {}
    peer = rule.get("source") or rule.get("destination")
    return rule["direction"], rule["protocol"], peer, bounds.get("min"), bounds.get("max")


async def set_rules(api: OciApi, plan: ClusterPlan, group_id: str) -> None:
    path = f"networkSecurityGroups/{group_id}"
    present = await api.items(f"{path}/securityRules")
    wanted = {_gist(rule): rule for rule in rules_of(plan, group_id)}
    stale = [rule["id"] for rule in present if not wanted.pop(_gist(rule), None)]
    changes = (("add", "securityRules", list(wanted.values())), ("remove", "securityRuleIds", stale))
    for verb, key, rules in changes:
        for start in range(0, len(rules), _RULES_A_CALL):
            await api.call(
                "POST", f"{path}/actions/{verb}SecurityRules", {key: rules[start : start + _RULES_A_CALL]}
            )
