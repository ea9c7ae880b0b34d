import copy

import pytest

from skyhop.spec import config
from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.spec.pod_config import merge_pod_config


def write(path, namespace):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"kubernetes: {{namespace: {namespace}}}")
    return str(path)


def namespaces(home, **env):
    layers = config.client_layers({"HOME": str(home), **env}, home / "project")
    return [layer.data["kubernetes"]["namespace"] for layer in layers]


def test_the_first_user_file_is_read_and_then_the_projects(tmp_path):
    assert namespaces(tmp_path) == []
    for path, name in (
        (".sky/skyconfig.yaml", "oldest"),
        (".sky/config.yaml", "old"),
        (".skyhop/config.yaml", "own"),
    ):
        write(tmp_path / path, name)
        assert namespaces(tmp_path) == [name]
    write(tmp_path / "project/.sky.yaml", "project")
    write(tmp_path / "elsewhere/config.yaml", "moved")
    assert namespaces(tmp_path, SKYHOP_HOME="~/elsewhere") == ["moved", "project"]


def test_variables_move_the_files(tmp_path):
    write(tmp_path / ".sky/config.yaml", "user")
    write(tmp_path / "project/.sky.yaml", "project")
    other = write(tmp_path / "project/other.yaml", "other")
    assert namespaces(tmp_path, SKYPILOT_GLOBAL_CONFIG=other) == ["other", "project"]
    assert namespaces(tmp_path, SKYPILOT_PROJECT_CONFIG="other.yaml") == ["user", "other"]
    assert namespaces(tmp_path, SKYPILOT_CONFIG=other) == ["other"]
    with pytest.raises(InvalidSkyPilotConfigError, match="SKYPILOT_CONFIG names"):
        namespaces(tmp_path, SKYPILOT_CONFIG="gone.yaml")


def test_the_servers_file(tmp_path):
    env = {"SKYHOP_HOME": str(tmp_path)}
    assert config.server_layer(env).data == {}
    write(tmp_path / "server.yaml", "a")
    assert config.server_layer(env).data == {"kubernetes": {"namespace": "a"}}
    env["SKYHOP_SERVER_CONFIG"] = write(tmp_path / "other.yaml", "b")
    assert config.server_layer(env).data == {"kubernetes": {"namespace": "b"}}


def test_flags(tmp_path):
    layer = config.flag_layer(["kubernetes.ports=PodIP", "kubernetes.allowed_contexts=[a=b, c]"])
    assert layer.data == {"kubernetes": {"ports": "podip", "allowed_contexts": ["a=b", "c"]}}
    path = write(tmp_path / "c.yaml", "a")
    assert config.flag_layer([path]).data == {"kubernetes": {"namespace": "a"}}
    for values, message in (
        ([path, "a=b"], "not both"),
        (["gone.yaml"], "neither a file"),
        (["kubernetes.namespace="], "needs a key and a value"),
        (["kubernetes.namespce=a"], "Did you mean 'namespace'"),
        (["kubernetes.namespace=[a"], "not valid YAML"),
    ):
        with pytest.raises(InvalidSkyPilotConfigError, match=message):
            config.flag_layer(values)


def test_errors_have_lines_and_show_no_token(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(
        "kubernetes:\n  custom_metadata: {name: a}\napi_server:\n  service_account_token: hunter2\n"
    )
    with pytest.raises(InvalidSkyPilotConfigError) as caught:
        config.file_layer(str(path))
    assert [line.split(": ")[0] for line in str(caught.value).split("\n")] == [f"{path}:2:21", f"{path}:4:26"]
    assert "hunter2" not in str(caught.value)


def test_a_key_with_no_effect_gives_one_warning():
    data = {
        "jobs": {"controller": {"resources": {"cpus": 4}, "consolidation_mode": True}},
        "kubernetes": None,
    }
    assert [warning.split(": ")[:3] for warning in config.read_config(data, "c").warnings] == [
        ["c", "jobs.controller", "Ignored"]
    ]


def test_server_keys_are_dropped_and_named():
    data = {
        "admin_policy": "a.B",
        "api_server": {"endpoint": "http://localhost", "logs_retention_hours": 1},
        "kubernetes": {"namespace": "a", "context_configs": {"c": {"system_namespace": "b"}}},
    }
    kept, dropped = config.without_server_keys(data)
    assert kept == {"kubernetes": {"namespace": "a"}}
    assert dropped == [
        "admin_policy",
        "api_server.logs_retention_hours",
        "kubernetes.context_configs.c.system_namespace",
    ]
    assert config.merge(kept, config.only_server_keys(data)) == data


def test_lists_are_replaced_except_in_a_pod():
    def layer(word):
        return {"kubernetes": {"allowed_contexts": [word], "pod_config": {"spec": {"tolerations": [word]}}}}

    merged = config.merge(layer("a"), layer("b"), {"kubernetes": None})["kubernetes"]
    assert merged == {"allowed_contexts": ["b"], "pod_config": {"spec": {"tolerations": ["a", "b"]}}}
    assert config.get_nested(merged, ("allowed_contexts", "x"), 5) == 5


def test_a_sidecar_in_a_lower_layer_is_not_the_main_container():
    sidecar, main = {"name": "sidecar"}, {"image": "a"}
    merged = config.merge(*({"pod_config": {"containers": [each]}} for each in (sidecar, main)))
    assert merged["pod_config"]["containers"] == [sidecar, main]


def test_patching_a_pod():
    pod = {
        "containers": [{"name": "own", "args": ["a"], "env": [{"name": "A", "value": "1"}]}],
        "os": {"a": 1},
    }
    patch = {
        "containers": [
            {"name": "ray-node", "args": ["b"]},
            {"env": [{"name": "A", "value": "2"}, {"name": "B"}]},
            {"name": "sidecar"},
        ],
        "os": None,
    }
    before = copy.deepcopy((pod, patch))
    merged = merge_pod_config(pod, patch)
    main = {"name": "own", "args": ["b"], "env": [{"name": "A", "value": "2"}, {"name": "B"}]}
    assert merged == {"containers": [main, {"name": "sidecar"}], "os": None}
    merged["containers"][1]["image"] = "x"
    assert (pod, patch) == before


@pytest.mark.parametrize("containers", [{"name": "a"}, "a", ["a"]])
def test_a_clash_of_kinds_names_the_place(containers):
    with pytest.raises(InvalidSkyPilotConfigError, match=r"spec\.containers"):
        merge_pod_config({"spec": {"containers": [{"name": "own"}]}}, {"spec": {"containers": containers}})


def test_an_allowance_that_names_nothing_is_warned_of(tmp_path):
    right = ["sidecars", "volumes.shared", "slurm.local", "kubernetes", "kubernetes.pod_config.spec.volumes"]
    (path := tmp_path / "config.yaml").write_text(
        f"rbac: {{allow: {[*right, 'sidecar', 'kubernetes.podconfig']}}}"
    )
    first, second = config.file_layer(str(path)).warnings
    assert "Did you mean 'sidecars'?" in first and "Did you mean 'kubernetes.pod_config'?" in second


def test_a_flag_keeps_a_time_as_text_only_for_slurm():
    flags = ["kubernetes.provision_timeout=10:00", "slurm.cluster_configs.big.sbatch_options.time=10:00"]
    assert config.flag_layer(flags).data == {
        "kubernetes": {"provision_timeout": 600},
        "slurm": {"cluster_configs": {"big": {"sbatch_options": {"time": "10:00"}}}},
    }
