from pathlib import Path

import pytest
from msgspec.structs import replace

from skyhop.exceptions import AccessDenied, InvalidRequest, QuotaExceeded
from skyhop.providers.oci import OCIProvider
from skyhop.providers.oci.api import _to_error
from skyhop.providers.oci.provider import _BILLED_WHILE_STOPPED
from skyhop.providers.vm import Reply
from tests.providers.clouds.desk import desk_of
from tests.providers.clouds.fake_oci import REGION, TENANCY, FakeOCI

desk = desk_of(OCIProvider, FakeOCI)


def test_profiles_and_sessions(desk):
    config = Path(desk.env["OCI_CLI_CONFIG_FILE"])
    more = "\n[wrong]\nfingerprint=00\n[session]\nsecurity_token_file=~/token\nuser=\n"
    more += "[keyless]\nkey_file=~/token\n"
    config.write_bytes((config.read_text() + more).replace("\n", "\r\n").encode("utf-8-sig"))
    (desk.folder / "token").write_text("good\n")
    expected = {"wrong": "Check the key", "absent": "no profile 'absent'", "keyless": "not a private RSA key"}
    for profile, words in expected.items():
        desk.env = desk.env | {"OCI_CLI_PROFILE": profile}
        assert words in desk.check()
    desk.env = desk.env | {"OCI_CLI_PROFILE": "session"}
    assert desk.check() == ""


def test_zones_are_the_domains_that_have_the_shape_in_a_subscribed_region(desk):
    desk.cloud.page_size = 1
    offers = desk.run(desk.provider.offers(desk.access(), None))
    zones = {(it.instance_type, it.region): desk.run(desk.provider.zones(desk.access(), it)) for it in offers}
    assert zones == {
        ("VM.Standard2.4", REGION): ["PHX-AD-1", "PHX-AD-2"],
        ("VM.GPU.A10.1", REGION): ["PHX-AD-2"],
    }
    assert desk.run(desk.provider.zones(desk.access(), replace(offers[0], region="eu-paris-1"))) == []
    with pytest.raises(InvalidRequest, match="service limits"):
        desk.plan("VM.GPU.A10.1", offer={"zone": "PHX-AD-1"})


def test_the_default_images(desk):
    bodies = [desk.create(desk.plan(shape)) for shape in ("VM.Standard2.4", "VM.GPU.A10.1")]
    names = [desk.cloud.objects[it["sourceDetails"]["imageId"]]["displayName"] for it in bodies]
    assert names == ["Canonical-Ubuntu-24.04-2026.01.01-0", "Oracle-Linux-9.6-Gen2-GPU-2025.10.23-0"]


def test_clusters_share_one_network_whose_own_list_lets_no_one_in(desk):
    desk.create(desk.plan())
    desk.create(desk.plan(use_spot=True, disk_size=20))
    assert "50 GB" in desk.warnings
    assert [len(desk.cloud.all(kind)) for kind in ("vcns", "subnets", "internetGateways")] == [1, 1, 1]
    assert [rule["protocol"] for rule in desk.cloud.all("securityLists")[0]["ingressSecurityRules"]] == ["1"]


def test_a_named_compartment_and_network(desk):
    vcn = desk.cloud.add("vcns", {"compartmentId": TENANCY})["id"]
    private, public = (
        desk.cloud.add("subnets", {"vcnId": vcn, "prohibitPublicIpOnVnic": it}) for it in (True, False)
    )
    regions = {"default": {"compartment_ocid": "ocid1.compartment.oc1..ml"}, REGION: {"vcn_ocid": vcn}}
    desk.create(desk.plan(config={"region_configs": regions}))
    (instance,) = desk.cloud.all("instances")
    assert (
        instance["compartmentId"].endswith("..ml")
        and instance["createVnicDetails"]["subnetId"] == public["id"]
    )
    with pytest.raises(InvalidRequest, match="use_internal_ips"):
        desk.plan(config={"region_configs": {REGION: {"vcn_subnet": private["id"]}}})


def test_many_rules_go_in_batches_and_are_taken_back(desk):
    ports = range(8000, 8060, 2)
    desk.share(plan := desk.plan(ports=tuple(map(str, ports))))
    assert desk.cloud.open_ports() == {22, *ports}
    desk.share(replace(plan, choice=replace(plan.choice, resources=replace(plan.choice.resources, ports=()))))
    assert desk.cloud.open_ports() == {22}


def test_a_404_for_a_machine_that_is_there_is_a_missing_right(desk):
    desk.create(plan := desk.plan())
    region, (instance,) = desk.region(plan), desk.instances(plan)
    desk.run(region.terminate("ocid1.instances.oc1.phx.gone"))
    desk.cloud.terminate_instance = lambda *_: (404, {"code": "NotAuthorizedOrNotFound", "message": "No."})
    with pytest.raises(AccessDenied, match="policies"):
        desk.run(region.terminate(instance.id))


def test_a_label_that_it_does_not_take_rules_out_the_whole_cloud(desk):
    desk.create(desk.plan(labels={"cost-centre": "ml_7"}))
    with pytest.raises(InvalidRequest, match=r"label example\.org/team") as caught:
        desk.plan(labels={"example.org/team": "ml"})
    assert caught.value.scope == "provider"


def test_a_container_is_refused_on_the_gpu_image_that_has_no_docker(desk):
    with pytest.raises(InvalidRequest, match="image_tag_gpu"):
        desk.plan("VM.GPU.A10.1", image_id="docker:ubuntu")
    image = desk.plan().pinned["layout"]["pinned"]["image"]
    config = {"region_configs": {REGION: {"image_tag_gpu": image}}}
    body = desk.create(desk.plan("VM.GPU.A10.1", image_id="docker:ubuntu", config=config))
    assert body["sourceDetails"]["imageId"] == image


def test_the_shapes_that_are_billed_while_stopped():
    billed = ["VM.GPU3.1", "BM.GPU.A10.4", "VM.GPU.A100.40G.1", "VM.DenseIO2.8", "BM.HPC2.36"]
    shapes = [*billed, "VM.GPU.A10.1", "VM.Standard2.4", "VM.Optimized3.Flex"]
    assert [*filter(_BILLED_WHILE_STOPPED.search, shapes)] == billed


@pytest.mark.parametrize("code", ["LimitExceeded", "QuotaExceeded"])
def test_a_service_limit_and_a_compartment_quota_are_both_quotas(code):
    assert isinstance(_to_error(Reply(400, {"code": code, "message": "No."})), QuotaExceeded)
