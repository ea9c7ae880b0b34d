"""What a team's server shows of one user's credentials to another, and whose token it makes."""

from tests.team.inside import serving
from tests.team.simulated import launch_call, simulated


async def test_a_token_is_of_the_user_named_and_never_of_the_caller_by_accident(tmp_path):
    async with serving(tmp_path) as server:
        made = await server.ok("admin", "POST", "tokens", {"name": "ci", "user": "Viewer"})
        assert (made["record"]["user_name"], made["role"]) == ("viewer", "viewer")
        assert "empty" in await server.refused(400, "admin", "POST", "tokens", {"name": "ci", "user": ""})
        assert "no user" in await server.refused(400, "admin", "POST", "tokens", {"name": "ci", "user": "al"})


async def test_a_viewer_sees_no_credential_of_a_command_or_a_task_file(tmp_path):
    run = "git clone https://bot:hush@host/repo && train --token hush"
    task = {"run": run, "envs": dict.fromkeys(("HF_TOKEN_RO", "OPENAI_API_KEY_2", "SLACK_WEBHOOK"), "hush")}
    async with simulated(tmp_path) as server:
        await server.ok("alice", "POST", "clusters/launch", launch_call("dev", task, command=f"skyhop {run}"))
        await server.ok("alice", "POST", "jobs/launch", {**launch_call("", {}), "documents": [task]})
        for route in ("clusters?all_users=true", "dashboard/jobs/1/task-file"):
            shown = str(await server.ok("viewer", "GET", route))
            assert "https://<redacted>@host/repo" in shown and "hush" not in shown
