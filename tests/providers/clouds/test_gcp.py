import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from skyhop.exceptions import (
    InvalidRequest,
    NoCapacity,
    QuotaExceeded,
    VolumeInUseError,
    VolumeNotFoundError,
    VolumeTopologyConflictError,
)
from skyhop.placement.plan import Access, VolumeMount
from skyhop.providers.gcp import GCPProvider
from skyhop.providers.gcp.requests import boot_disk_type
from skyhop.providers.vm.render import NodeTemplate
from skyhop.spec.types import VolumeSpec
from tests.providers.clouds.desk import desk_of
from tests.providers.clouds.fake_gcp import PROJECT, FakeGCP

desk = desk_of(GCPProvider, FakeGCP)


def log_in_as_user(desk, refresh_token):
    folder = desk.folder / ".config/gcloud"
    (folder / "configurations").mkdir(parents=True, exist_ok=True)
    login = {
        "type": "authorized_user",
        "client_id": "id",
        "client_secret": "hush",
        "refresh_token": refresh_token,
    }
    login["token_uri"] = f"{desk.cloud.url}/token"
    (folder / "application_default_credentials.json").write_text(json.dumps(login))
    (folder / "active_config").write_text("work\n")
    (folder / "configurations/config_work").write_text(f"[core]\nproject = {PROJECT}\n")
    desk.env.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    return folder


def test_a_users_login_that_has_expired_is_named_and_a_new_one_works(desk):
    log_in_as_user(desk, "revoked")
    said = desk.check()
    assert "expired or revoked" in said and "application-default login" in said and "hush" not in said
    log_in_as_user(desk, "good")
    assert desk.check() == ""
    desk.cloud.tokens.clear()
    assert desk.check() == "", "a token that is withdrawn early is replaced"


def test_a_cluster_stays_in_its_project_when_the_default_changes(desk):
    folder = log_in_as_user(desk, "good")
    desk.create(plan := desk.plan())
    (folder / "configurations/config_work").write_text("[core]\nproject = another\n")
    assert "projects/another" in desk.check()
    assert len(desk.instances(plan)) == 1


@pytest.mark.parametrize("text", ["", "[]", '{"private_key": "hush', '{"project_id": "p", "type": "hush"}'])
def test_a_broken_key_file_is_named_but_not_quoted(desk, text):
    Path(desk.env["GOOGLE_APPLICATION_CREDENTIALS"]).write_text(text)
    assert "gcp-key.json" in (said := desk.check()) and "hush" not in said


def test_a_spot_gpu_machine(desk):
    config = {"remote_identity": "SERVICE_ACCOUNT", "enable_gvnic": True, "labels": {"team": "ml"}}
    body = desk.create(
        desk.plan("n1-standard-8", config=config, use_spot=True, disk_size=80, disk_tier="best")
    )
    disk = body["disks"][0]["initializeParams"]
    assert body["guestAccelerators"][0]["acceleratorType"].endswith("/nvidia-tesla-t4")
    assert (
        "nvidia" in disk["sourceImage"]
        and disk["diskType"].endswith("/pd-ssd")
        and disk["diskSizeGb"] == "80"
    )
    assert body["scheduling"]["provisioningModel"] == "SPOT"
    assert body["labels"]["team"] == disk["labels"]["team"] == "ml"
    assert body["serviceAccounts"] and body["networkInterfaces"][0]["nicType"] == "GVNIC"


def test_a_machine_has_no_identity_by_default(desk):
    assert "serviceAccounts" not in desk.create(desk.plan())


@pytest.mark.parametrize(
    ("machine", "tier", "kind"),
    [
        ("n2-standard-8", None, "pd-balanced"),
        ("n2-standard-8", "low", "pd-standard"),
        ("g2-standard-8", "low", "pd-balanced"),
        ("h3-standard-88", "high", "pd-balanced"),
        ("c4-standard-8", "high", "hyperdisk-balanced"),
        ("a3-ultragpu-8g", None, "hyperdisk-balanced"),
    ],
)
def test_the_boot_disk_is_one_that_the_series_takes(machine, tier, kind):
    assert boot_disk_type(machine, tier) == kind


@pytest.mark.parametrize(
    ("config", "subnet"),
    [
        ({}, "default"),
        ({"vpc_name": "lab"}, "lab-one"),
        ({"subnet_names": ["elsewhere", "lab-two", "lab-one"]}, "lab-two"),
    ],
)
def test_the_subnet_follows_the_config(desk, config, subnet):
    desk.cloud.page_size = 1
    assert desk.create(desk.plan(config=config))["networkInterfaces"][0]["subnetwork"].endswith(f"/{subnet}")


def test_a_shared_vpc_gets_no_rules(desk):
    desk.create(desk.plan(config={"vpc_name": "host-project/lab"}))
    assert "Shared VPC" in desk.warnings and not desk.cloud.all("firewalls")


def test_narrow_ssh_sources_beat_the_default_networks_rule(desk):
    desk.share(desk.plan(config={"ssh_source_ranges": ["10.1.0.0/16"]}))
    allowed, denied = sorted(desk.cloud.all("firewalls"), key=lambda rule: rule["priority"])
    assert allowed["sourceRanges"] == ["10.1.0.0/16"] and denied["denied"] and not desk.cloud.open_ports()


@pytest.mark.parametrize(
    ("wish", "words"),
    [
        ({"config": {"vpc_name": "nowhere"}}, "no subnet of the network nowhere in us-central1"),
        ({"image_id": "mine"}, "no disk image mine"),
        ({"machine": "g2-standard-8", "disk_size": 20}, "needs a disk of 50 GB"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(desk, wish, words):
    with pytest.raises(InvalidRequest, match=words):
        desk.plan(**wish)


@pytest.mark.parametrize(
    ("fault", "error", "scope"), [("capacity", NoCapacity, "zone"), ("quota", QuotaExceeded, "region")]
)
def test_a_start_can_fail_in_its_operation(desk, fault, error, scope):
    desk.create(plan := desk.plan())
    desk.cloud.fail(fault)
    with pytest.raises(error) as caught:
        desk.run(desk.region(plan).start(desk.instances(plan)[0].id))
    assert caught.value.scope == scope


def make_volume(desk, **fields):
    spec = VolumeSpec(
        **{"name": "My_Data", "type": "gcp-pd", "zone": "us-central1-a", "size_gb": 10} | fields
    )
    volume = desk.run(desk.provider.prepare_volume(spec, Access(desk.env)))
    desk.run(desk.provider.ensure_volume(volume))
    return volume


def test_a_volume_is_held_by_one_cluster_and_outlives_it(desk):
    volume, provider = make_volume(desk), desk.provider
    assert make_volume(desk) == volume and volume.spec.region == "us-central1"
    mounted = {"volumes": (VolumeMount("/data", volume.spec, volume),)}
    with pytest.raises(VolumeTopologyConflictError):
        desk.plan(plan=mounted | {"num_nodes": 2})
    desk.create(plan := desk.plan(plan=mounted))
    region, (instance,) = desk.region(plan), desk.instances(plan)
    for _ in range(2):
        desk.run(region.attach(NodeTemplate(plan, 0).order(), instance))
    with pytest.raises(VolumeInUseError):
        desk.plan(plan=mounted | {"name": "other"})
    with pytest.raises(VolumeInUseError):
        desk.run(provider.delete_volume(volume))

    desk.run(region.terminate(instance.id))
    assert desk.run(provider.observe_volume(volume)).ready
    assert [it.volume for it in desk.run(region.items("abc123")) if it.kind == "disk"] == [
        volume.name_on_backend
    ]
    adopted = make_volume(desk, name=volume.name_on_backend, use_existing=True, size_gb=None)
    assert replace(adopted, spec=volume.spec) == volume and adopted.spec.size_gb == 10
    assert desk.run(provider.delete_volume(adopted)) and desk.cloud.all("disks"), "it was only registered"
    assert desk.run(provider.delete_volume(volume)) and not desk.cloud.all("disks")


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"zone": None}, InvalidRequest, "needs a zone"),
        ({"zone": "mars-1-a"}, InvalidRequest, "no zone mars-1-a"),
        ({"size_gb": 1}, InvalidRequest, "at least 10 GB"),
        ({"name": "absent", "use_existing": True}, VolumeNotFoundError, "no disk 'absent'"),
    ],
)
def test_a_volume_that_cannot_be(desk, fields, error, words):
    with pytest.raises(error, match=words):
        make_volume(desk, **fields)


def test_a_label_that_it_does_not_take_rules_out_the_whole_cloud(desk):
    desk.create(desk.plan(labels={"cost-centre": "ml_7"}))
    with pytest.raises(InvalidRequest, match=r"label example\.org/team") as caught:
        desk.plan(labels={"example.org/team": "ml"})
    assert caught.value.scope == "provider"


@pytest.mark.parametrize(("gpu", "is_swapped"), [("V100", True), ("T4", False)])
def test_an_old_gpu_gets_the_closed_kernel_module(desk, gpu, is_swapped):
    body = desk.create(desk.plan("n1-standard-8", offer={"accelerator": gpu}))
    assert ('install "linux-modules-nvidia' in body["metadata"]["items"][0]["value"]) == is_swapped
