from skyhop.spec.errors import Unreachable
from tests.simulation import node
from tests.simulation.scenario import simulate
from tests.simulation.users import task


def test_a_job_on_its_way_to_one_node_arrives_although_another_is_lost(monkeypatch):
    submit = node.Driver.submit

    async def scenario(users):
        system = users.system
        await users.submit("a", task("first", 1, num_nodes=2), is_launch=True)
        await users.until(lambda: any(each.jobs for each in system.cloud.all_nodes()))
        head, worker = sorted(system.cloud.all_nodes(), key=lambda each: each.rank)
        await users.until(lambda: head.jobs and not head.active() and not worker.active())

        async def fail_once(driver, order):
            monkeypatch.setattr(node.Driver, "submit", submit)
            worker.die()
            system.cloud.vanish(worker)
            raise Unreachable("The call timed out.")

        monkeypatch.setattr(node.Driver, "submit", fail_once)
        await users.submit("a", task("second", 1), is_launch=False)
        await users.until(lambda: len(head.jobs) == 2)
        assert not worker.is_alive

    simulate(scenario, 0, crash_rate=0, fault_rate=0)
