from skyhop.control import team_config


def test_the_log_has_the_warnings_of_the_servers_file_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path), "SKYHOP_HOME": str(tmp_path)})
    monkeypatch.setattr(team_config, "_last", (None, {}))
    (tmp_path / "server.yaml").write_text("rbac: {allow: [sidecar]}")
    assert team_config.current() == team_config.current() == {"rbac": {"allow": ["sidecar"]}}
    assert caplog.text.count("There is no 'sidecar'") == 1
