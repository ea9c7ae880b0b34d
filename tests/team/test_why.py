from skyhop.store import rows
from tests.team.simulated import launch_call, simulated


async def test_an_unfinished_jobs_reason_comes_with_its_hint(tmp_path):
    def hold_up(db):
        cluster = rows.live_cluster(db, "dev")
        [job] = rows.open_jobs(db, cluster.id)
        job.reason, job.hint = "It is stuck.", "Push it."
        rows.save_job(db, cluster.id, job)

    async with simulated(tmp_path) as server:
        await server.ctx.clusters.close()
        await server.ok("alice", "POST", "clusters/launch", launch_call("dev", {"run": "true"}))
        await server.seed(hold_up)
        story = await server.ok("alice", "GET", "clusters/dev/story")
        assert "Job 1: It is stuck. Push it." in story["reason"]
