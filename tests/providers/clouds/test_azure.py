from pathlib import Path

import pytest

from skyhop.exceptions import InvalidRequest
from skyhop.providers.azure import AzureProvider
from skyhop.providers.azure.requests import has_premium_disks
from skyhop.providers.vm.render import NodeTemplate
from tests.providers.clouds.desk import desk_of
from tests.providers.clouds.fake_azure import SUBSCRIPTION, FakeAzure, token_service

desk = desk_of(AzureProvider, FakeAzure)


@pytest.fixture
def authority(tmp_path, monkeypatch):
    with token_service(tmp_path, monkeypatch) as url:
        yield url


def test_az_says_why_it_gives_no_token(desk):
    az = Path(desk.env["AZURE_CONFIG_DIR"], "az")
    az.write_text("#!/bin/sh\necho 'ERROR: AADSTS700082: The refresh token has expired.' >&2; exit 1\n")
    assert "AADSTS700082" in (said := desk.check()) and "az login" in said
    desk.env["PATH"] = str(desk.folder)
    assert "not on the PATH" in desk.check()


def test_a_workload_identity_needs_no_az(desk, authority):
    (token := desk.folder / "token").write_text("stale\n")
    desk.env |= {"PATH": "", "AZURE_FEDERATED_TOKEN_FILE": str(token), "AZURE_AUTHORITY_HOST": authority}
    desk.env |= {"AZURE_CLIENT_ID": "client", "AZURE_TENANT_ID": "tenant"}
    assert "AZURE_SUBSCRIPTION_ID" in desk.check()
    desk.env["AZURE_SUBSCRIPTION_ID"] = SUBSCRIPTION
    assert "AADSTS700211" in desk.check()
    token.write_text("good\n")
    assert desk.run(desk.provider.check(desk.access())).regions == ("eastus", "westeurope")


def test_a_client_secret_is_for_buckets_and_rents_no_machines(desk, authority):
    desk.env |= {"AZURE_AUTHORITY_HOST": authority, "AZURE_SUBSCRIPTION_ID": SUBSCRIPTION}
    desk.env |= {"AZURE_CLIENT_ID": "client", "AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_SECRET": "good"}
    Path(desk.env["AZURE_CONFIG_DIR"], "azureProfile.json").unlink()
    assert "No login was found" in desk.check()


def test_a_spot_gpu_cluster(desk):
    config = {"remote_identity": [{"other-*": "wrong"}, {"de*": "trainer"}]}
    plan = desk.plan(
        "Standard_NC8as_T4_v3", config=config, plan={"num_nodes": 2}, use_spot=True, disk_tier="low"
    )
    first, second = (desk.create(plan, rank) for rank in range(2))
    properties = first["properties"]
    assert (properties["priority"], properties["evictionPolicy"]) == ("Spot", "Delete")
    assert properties["storageProfile"]["imageReference"]["offer"] == "ubuntu-hpc"
    assert properties["storageProfile"]["osDisk"]["managedDisk"]["storageAccountType"] == "Standard_LRS"
    assert properties["proximityPlacementGroup"] == second["properties"]["proximityPlacementGroup"]
    assert next(iter(first["identity"]["userAssignedIdentities"])).endswith("/trainer")
    assert desk.provider.stop_obstacle(plan) and "bills" in desk.warnings


def test_a_stop_deallocates_even_a_machine_that_is_off(desk):
    desk.create(plan := desk.plan())
    desk.cloud.machines()[0].power_off()
    (instance,) = desk.instances(plan)
    assert instance.state == "stopped" and not desk.cloud.deallocated
    desk.run(desk.region(plan).stop(instance.id))
    assert desk.cloud.deallocated


def test_a_named_group_and_network_are_used_and_not_made(desk):
    group = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/Ours"
    network = f"{group}/providers/Microsoft.Network/virtualNetworks/lab"
    subnets = [
        {"name": name, "id": f"{network}/subnets/{name}", "properties": {}} for name in ("GatewaySubnet", "a")
    ]
    given = {"id": network, "name": "lab", "location": "eastus", "properties": {"subnets": subnets}}
    desk.cloud.objects |= {group.lower(): {"id": group}, network.lower(): given}
    desk.create(desk.plan(config={"resource_group_vm": "Ours", "vpc_name": "lab"}))
    (interface,) = desk.cloud.all("networkInterfaces")
    assert interface["properties"]["ipConfigurations"][0]["properties"]["subnet"]["id"].endswith("/subnets/a")
    assert all(key.startswith(group.lower()) for key in desk.cloud.objects)
    assert desk.cloud.all("virtualNetworks") == [given]


@pytest.mark.parametrize(
    ("wish", "words"),
    [
        ({"config": {"vpc_name": "nowhere"}}, "no network 'nowhere'"),
        ({"config": {"resource_group_vm": "nowhere"}}, "no resource group 'nowhere'"),
        ({"image_id": "ubuntu"}, "PUBLISHER:OFFER:SKU:VERSION"),
        ({"offer": {"instance_type": "Standard_NV36ads_A10_v5", "accelerator": "A10"}}, "GRID driver"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(desk, wish, words):
    with pytest.raises(InvalidRequest, match=words):
        desk.plan(**wish)


def test_which_sizes_take_premium_disks():
    sizes = ("Standard_D8s_v6", "Standard_E8-4ds_v4", "Standard_DS2_v2", "Standard_D8_v5", "Standard_NC6")
    assert [has_premium_disks(size) for size in sizes] == [True, True, True, False, False]


def test_a_label_that_it_does_not_take_rules_out_the_whole_cloud(desk):
    desk.create(desk.plan(labels={"cost-centre": "ml_7"}))
    with pytest.raises(InvalidRequest, match=r"label example\.org/team") as caught:
        desk.plan(labels={"example.org/team": "ml"})
    assert caught.value.scope == "provider"


def test_a_machine_is_listed_under_the_id_that_its_create_gave(desk):
    desk.share(plan := desk.plan())
    made = desk.run(desk.region(plan).create(NodeTemplate(plan, 0).order("token")))
    assert [it.id for it in desk.instances(plan)] == [made]


@pytest.mark.parametrize(("gpu", "sku"), [("T4", "2204"), ("V100", "2204-v100"), ("V100-32GB", "2204-v100")])
def test_the_default_image_has_a_driver_for_the_gpu(desk, gpu, sku):
    body = desk.create(desk.plan("Standard_NC8as_T4_v3", offer={"accelerator": gpu}))
    assert body["properties"]["storageProfile"]["imageReference"]["sku"] == sku
