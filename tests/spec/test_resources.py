import pytest

from skyhop.spec import accelerators, declarations, infra
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.ports import expand_ports
from skyhop.spec.quantities import parse_accelerator
from skyhop.spec.types import Accelerator, Amount, Autostop, Hook, JobRecovery, ResourceSpec
from tests.spec.reading import errors, parsed, task


@pytest.mark.parametrize(
    ("written", "fields"),
    [
        ("infra: AWS/us-east-1", {"cloud": "aws", "region": "us-east-1"}),
        ("infra: '*/*/z'", {"zone": "z"}),
        (
            "infra: k8s/arn:aws:eks:r:1:cluster/a",
            {"cloud": "kubernetes", "region": "arn:aws:eks:r:1:cluster/a"},
        ),
        ("infra: slurm/c/p, memory: 0", {"cloud": "slurm", "region": "c", "zone": "p", "memory": Amount(0)}),
        ("cloud: Local", {"cloud": "local"}),
        ("gpus: a100-80gb:4", {"accelerator": Accelerator("A100-80GB", 4)}),
        ("accelerators: {l4: 0.5}", {"accelerator": Accelerator("L4", 0.5)}),
        ("accelerators: nvidia:24GB+:2", {"accelerator": Accelerator(None, 2, Amount(24, True), "NVIDIA")}),
        ("accelerators: TPU-V6E-8", {"accelerator": Accelerator("tpu-v6e-8")}),
        ("cpus: 0.5+", {"cpus": Amount(0.5, at_least=True)}),
        ("memory: 512mb+", {"memory": Amount(0.5, at_least=True)}),
        ("memory: 4x", {"memory": Amount(4, per_cpu=True)}),
        ("disk_size: 1TB", {"disk_size": 1024}),
        ("disk_size: 256", {}),
        ("disk_tier: HIGH, local_disk: 1000+", {"disk_tier": "high", "local_disk": "nvme:1000+"}),
        ("ports: [80, 81-83, '443,80']", {"ports": ("80-83", "443")}),
        ("image_id: {null: ami, docker: a}", {"image_id": {"*": "ami", "docker": "a"}}),
        ("region: r, image_id: {r: ami}", {"region": "r", "image_id": "ami"}),
        ("autostop: true", {"autostop": Autostop(0)}),
        ("autostop: 2h", {"autostop": Autostop(120)}),
        ("autostop: false", {"autostop": "off"}),
        ("autostop: -1", {"autostop": "off"}),
        ("autostop: {down: true, wait_for: NONE}", {"autostop": Autostop(0, True, "none")}),
        ("job_recovery: failover", {"job_recovery": JobRecovery("FAILOVER")}),
        (
            "job_recovery: {recover_on_exit_codes: 0}",
            {"job_recovery": JobRecovery(recover_on_exit_codes=(0,))},
        ),
        ("cpus: null, image_id: ''", {}),
    ],
)
def test_grammar(written, fields):
    assert task(f"resources: {{{written}}}").resources == (ResourceSpec(**fields),)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("infra: kubernets", "Did you mean 'kubernetes'?"),
        ("infra: aws/a/b/c", "cloud/region/zone"),
        ("infra: aws, region: r", "cannot be combined with region"),
        ("gpus: L4, accelerators: L4", "another name"),
        ("accelerators: 'L4:0'", "above 0"),
        ("accelerators: 'L4,T4'", "[A100, L4]"),
        ("accelerators: nvida:24GB", "Did you mean 'NVIDIA'?"),
        ("cpus: 500m", "4+"),
        ("cpus: .nan", "not valid"),
        ("cpus: true", "found true or false"),
        ("memory: 16G", "add a unit"),
        ("memory: 0", "more than 0"),
        ("disk_size: 1500MB", "whole number of GB"),
        ("ports: 90-80", "backwards"),
        ("ports: 70000", "1 to 65535"),
        ("labels: {a: 1}", "Put it in quotes"),
        ("autostop: 30s", "whole minutes"),
        ("priority: 1001", "at most 1000"),
        ("region: a, image_id: {b: ami}", "no image for the region"),
        ("hooks: []", "config.hooks"),
        ("any_of: [{}], ordered: [{}]", "Keep only one"),
        ("accelerators: [L4, T4], any_of: [{}]", "cannot be combined with any_of"),
        ("accelerators: {L4, T4}, ordered: [{}]", "cannot be combined with ordered"),
        ("any_of: [{job_recovery: FAILOVER}, {}]", "job_recovery differs"),
        ("any_of: [{priority: 1}, {priority: 2}]", "priority differs"),
    ],
)
def test_refused(written, message):
    assert message in errors(f"resources: {{{written}}}")


def test_a_list_of_accelerators_is_ordered_and_a_map_is_not():
    listed, mapped = (
        task(f"resources: {{accelerators: {text}}}") for text in ("[A100:4, L4]", "{A100:4, L4}")
    )
    assert [each.accelerator for each in listed.resources] == [Accelerator("A100", 4), Accelerator("L4")]
    assert listed.resources == mapped.resources
    assert (listed.resources_ordered, mapped.resources_ordered) == (True, False)


def test_alternatives_lie_over_their_siblings_and_not_over_each_other():
    text = (
        "resources: {ports: 80, labels: {a: x}, ordered: [{labels: {b: x}}, {labels: {c: x}, ports: null}]}"
    )
    assert task(text).resources == (
        ResourceSpec(ports=("80",), labels={"a": "x", "b": "x"}),
        ResourceSpec(labels={"a": "x", "c": "x"}),
    )


def test_old_spellings_work_with_a_warning_each():
    result = parsed(
        "resources:\n  spot_recovery: FAILOVER\n  candidates: [{cpus: 1}, {cpus: 2}]\n"
        "  autostop: {down: true, hook: save}\nexperimental: {config_overrides: {kubernetes: {namespace: a}}}"
    )
    (only,) = result.dag.tasks
    assert [each.job_recovery.strategy for each in only.resources] == ["FAILOVER", "FAILOVER"]
    assert only.hooks == (Hook("save", ("down",)),)
    assert only.config == {"kubernetes": {"namespace": "a"}}
    assert ["old spelling" in warning for warning in result.warnings] == [True] * 4


def test_a_number_in_another_base_is_pointed_out():
    assert "octal, which is 64" in parsed("resources: {disk_size: 0100}").warnings[0]
    assert "base 60, which is 1342" in parsed("resources:\n  ports: 22:22").warnings[0]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ({"infra": "k8s"}, {"cloud": "kubernetes", "region": None}),
        ({"infra": "none"}, {"cloud": None, "region": None}),
        ({"region": "*", "cloud": None}, {"cloud": "aws", "region": None}),
        ({"cpus": "None", "memory": "8+"}, {"cpus": None, "memory": Amount(8, True)}),
        ({"ports": ("81", "82"), "use_spot": False}, {"ports": ("81-82",), "use_spot": False}),
        ({"ports": ("none",)}, {"ports": ()}),
        ({"ports": ()}, {"ports": ("80",)}),
        ({"priority": "-5"}, {"priority": -5, "priority_class": None}),
        ({"priority": "high"}, {"priority": None, "priority_class": "high"}),
        ({"priority": "none"}, {"priority": None, "priority_class": None}),
    ],
)
def test_flags_change_every_alternative(flags, fields):
    text = "resources: {infra: aws/r, cpus: 2, ports: 80, use_spot: true, priority: 1, gpus: [L4, T4]}"
    found = [{key: getattr(each, key) for key in fields} for each in task(text, resources=flags).resources]
    assert found == [fields, fields]


def test_alternatives_that_a_flag_makes_equal_become_one():
    only = task("resources: {gpus: [L4, T4]}", resources={"accelerators": "h100"})
    assert (only.resources, only.resources_ordered) == (
        (ResourceSpec(accelerator=Accelerator("H100")),),
        False,
    )


def test_a_bad_flag_is_named():
    assert errors("run: x", resources={"accelerators": "L4:x"}).startswith("--gpus: ")
    assert errors("run: x", num_nodes=0).startswith("--num-nodes: ")
    assert "cannot be combined" in errors("run: x", resources={"infra": "aws", "zone": "z"})


@pytest.mark.parametrize(
    ("wanted", "offered", "met"),
    [
        ("h100", "H100-80GB", True),
        ("H100-80GB", "H100", True),
        ("A100", "A100-80GB", True),
        ("A100-80GB", "A100", False),
        ("A100-80G", "A100", False),
        ("L4", "L40", False),
        ("my-chip", "MY-CHIP", True),
        ("24GB", "L4", True),
        ("24GB", "L40S", False),
        ("24GB+", "L40S", True),
        ("24GB+", "T4", False),
        ("24GB+", "my-chip", False),
        ("amd:24GB+", "H100", False),
        ("amd:24GB+", "MI300X", True),
    ],
)
def test_accelerator_matching(wanted, offered, met):
    assert accelerators.satisfies(parse_accelerator(wanted), offered) is met


def test_accelerator_facts():
    assert [accelerators.canonical_name(name) for name in ("t4G", "a100-40gb", "Odd")] == [
        "T4g",
        "A100-40GB",
        "Odd",
    ]
    assert [accelerators.device_memory_gb(name) for name in ("A100", "H200-SXM", "Odd")] == [40, 141, None]
    assert [accelerators.maker(name) for name in ("L4", "tpu-v4-8", "Odd")] == ["NVIDIA", "Google", None]


def test_infra_and_ports_are_written_back():
    assert infra.format_infra(*infra.parse_infra("AWS/*/z")) == "aws/*/z"
    assert infra.display_name("k8s") == "Kubernetes"
    assert expand_ports(["443", "80-82", "81"]) == [80, 81, 82, 443]


def test_a_package_can_add_a_back_end(tmp_path, monkeypatch):
    with pytest.raises(InvalidTaskError):
        infra.parse_infra("acme/west")
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[skyhop.providers]\nacme = acme:Provider\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(declarations, "_installed", {})
    only = task("resources: {infra: Acme/west}\nconfig: {acme: {size: 1}}")
    assert (only.resources[0].cloud, only.config) == ("acme", {"acme": {"size": 1}})
