"""The network that a region's clusters share, and each cluster's security group."""

from __future__ import annotations

from skyhop.placement.plan import ClusterPlan
from skyhop.providers.oci.api import OciApi
from skyhop.providers.vm import uses_internal_ips
from skyhop.providers.vm.rest import Json
from skyhop.providers.vm.settings import ANYWHERE, open_tcp_ports
from skyhop.spec.errors import InvalidRequest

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
    """Ensures skyhop's own network, which is free and stays. Its subnet comes last, and so marks it done."""
    named = {"compartmentId": compartment, "displayName": "skyhop"}
    vcn = await api.ensure("vcns", {**named, "cidrBlocks": ["10.77.0.0/16"], "dnsLabel": "skyhop"})
    named["vcnId"] = vcn["id"]
    if not await api.items("subnets", **named):
        gateway = await api.ensure("internetGateways", {**named, "isEnabled": True})
        route = {"destination": ANYWHERE, "destinationType": "CIDR_BLOCK", "networkEntityId": gateway["id"]}
        await api.call("PUT", f"routeTables/{vcn['defaultRouteTableId']}", {"routeRules": [route]})
        # A new network's list lets everyone reach port 22. Only "packet too big" is left in.
        rules = {
            "ingressSecurityRules": [
                {"protocol": "1", "source": ANYWHERE, "icmpOptions": {"type": 3, "code": 4}}
            ],
            "egressSecurityRules": [{"protocol": "all", "destination": ANYWHERE}],
        }
        await api.call("PUT", f"securityLists/{vcn['defaultSecurityListId']}", rules)
    return await api.ensure("subnets", {**named, "cidrBlock": "10.77.0.0/16", "dnsLabel": "nodes"})


def security_rules(plan: ClusterPlan, group_id: str) -> list[Json]:
    rules: list[Json] = [
        {"direction": "EGRESS", "protocol": "all", "destinationType": "CIDR_BLOCK", "destination": ANYWHERE},
        {
            "direction": "INGRESS",
            "protocol": "all",
            "sourceType": "NETWORK_SECURITY_GROUP",
            "source": group_id,
        },
    ]
    for first, last, source in open_tcp_ports(plan):
        rule = {"direction": "INGRESS", "protocol": "6", "sourceType": "CIDR_BLOCK", "source": source}
        rules.append({**rule, "tcpOptions": {"destinationPortRange": {"min": first, "max": last}}})
    return rules


def _rule_key(rule: Json) -> tuple[object, ...]:
    bounds = (rule.get("tcpOptions") or {}).get("destinationPortRange") or {}
    peer = rule.get("source") or rule.get("destination")
    return rule["direction"], rule["protocol"], peer, bounds.get("min"), bounds.get("max")


async def set_rules(api: OciApi, plan: ClusterPlan, group_id: str) -> None:
    path = f"networkSecurityGroups/{group_id}"
    present = await api.items(f"{path}/securityRules")
    wanted = {_rule_key(rule): rule for rule in security_rules(plan, group_id)}
    stale = [rule["id"] for rule in present if not wanted.pop(_rule_key(rule), None)]
    changes = (("add", "securityRules", list(wanted.values())), ("remove", "securityRuleIds", stale))
    for verb, key, rules in changes:
        for start in range(0, len(rules), _RULES_A_CALL):
            await api.call(
                "POST", f"{path}/actions/{verb}SecurityRules", {key: rules[start : start + _RULES_A_CALL]}
            )
