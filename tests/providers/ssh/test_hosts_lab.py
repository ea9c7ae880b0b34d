"""The provider on real hosts: sharing them, losing them, and containers."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from skyhop.placement.plan import RegistryLogin
from skyhop.providers.base import Phase
from skyhop.providers.contract import open_bench
from skyhop.providers.remote import containers
from skyhop.spec.errors import AccessDenied, InvalidRequest, NoCapacity, Unreachable
from tests.providers.ssh.subjects import pool_subject
from tests.ssh_lab import PASSWORD, lab, leftovers, on
from tests.waiting import until

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("hosts")]

LOGIN = RegistryLogin("127.0.0.1:5000", "lab", PASSWORD)


def run(subject, tmp_path, work):
    async def main():
        async with open_bench(subject, tmp_path / "provider") as bench:
            await work(bench)

    asyncio.run(main())


async def sized(bench, num_nodes=1, gpus=0, login=None, **sizes):
    draft = await bench.draft(num_nodes, registry_login=login)
    kind = draft.choice.offer.accelerator if gpus else None
    choice = replace(draft.choice, accelerator=kind, accelerator_count=gpus, **sizes)
    return await bench.prepare(replace(draft, choice=choice))


async def devices(bench, plan):
    script = (
        'until [ -e "$SKYHOP_NODE_ROOT/ready" ]; do sleep 0.05; done; sed -n 3p "$SKYHOP_NODE_ROOT/ready"'
    )
    return (await bench.run(plan, "sh", "-c", script)).stdout.split()


async def failure(bench, plan):
    await bench.provider.ensure(plan, [0])
    return (await bench.until(plan, lambda nodes: nodes[0].failure))[0].failure


def test_two_installations_that_race_never_share_a_gpu(tmp_path):
    async def work(bench):
        async with open_bench(bench.subject, tmp_path / "other") as other:
            plans = [(each, await sized(each, gpus=1)) for each in (bench, other) * 3]
            starts = (each.provider.ensure(plan, [0]) for each, plan in plans)
            errors = await asyncio.gather(*starts, return_exceptions=True)
            assert sorted(type(error).__name__ for error in errors) == ["NoCapacity"] * 2 + ["NoneType"] * 4
            held = [await devices(*pair) for pair, error in zip(plans, errors, strict=True) if not error]
            assert sorted(held) == [[b"0"], [b"1"], [b"2"], [b"3"]]
            with pytest.raises(NoCapacity, match="has 0 of 4 H100-80GB free"):
                await sized(bench, gpus=1)

    run(pool_subject(tmp_path, 1), tmp_path, work)
    assert leftovers(1) == []


def test_plans_made_at_once_spread_and_a_stopped_node_gives_its_share_back(tmp_path):
    async def work(bench):
        first, second = await asyncio.gather(sized(bench, gpus=3), sized(bench, gpus=3))
        await asyncio.gather(bench.running(first), bench.running(second))
        with pytest.raises(NoCapacity, match="1 of 4"):
            await sized(bench, gpus=2)
        with pytest.raises(NoCapacity, match="CPUs free"):
            await sized(bench, cpus=first.choice.offer.cpus)
        with pytest.raises(InvalidRequest, match="needs 3 hosts, and 2 could"):
            await sized(bench, 3)

        await bench.provider.stop(first)
        third = await sized(bench, gpus=2)
        await bench.running(third)
        with pytest.raises(NoCapacity, match="taken the GPUs"):
            await bench.provider.start(first, [0])
        await bench.remove(third)
        await bench.provider.start(first, [0])
        assert len(await devices(bench, first)) == 3

    run(pool_subject(tmp_path, 1, 2), tmp_path, work)


def test_hosts_that_share_a_home_keep_apart_and_nothing_is_left(tmp_path):
    async def work(bench):
        plan = await sized(bench, 2, gpus=4)
        await bench.running(plan)
        litter = "mkdir -p a/b && chmod 500 a && setsid -f sleep 987 </dev/null >/dev/null 2>&1"
        assert (await bench.run(plan, "sh", "-c", litter, rank=1)).code == 0
        await bench.remove(plan, ranks=[1])
        assert "sleep 987" not in on(1, "ps -eo args") + on(2, "ps -eo args")
        assert {rank: node.phase for rank, node in (await bench.provider.observe(plan)).items()} == {
            0: "running"
        }

    run(pool_subject(tmp_path, 1, 2, user="roamer"), tmp_path, work)
    assert leftovers(1, "roamer") == leftovers(2, "roamer") == []


def test_a_worker_waits_for_its_head_while_the_server_runs_and_then_idles_out(tmp_path):
    async def work(bench):
        plan = await bench.plan(2)
        root = (await bench.running(plan))[1].root
        # An order is obeyed before the timer is checked, so the second shows that the check has been made.
        script = """
            cd "$1"; until [ -e leader/ready ] && [ -e ready ]; do sleep 0.05; done
            echo 0 jobs stop >autostop
            for _ in 1 2; do
                echo - 0 >orders/touch; echo >wake
                while [ -e orders/touch ]; do sleep 0.05; done
            done
            ! grep retiring journal
        """
        assert (await bench.run(plan, "sh", "-c", script, "sh", root, rank=1)).code == 0
        await bench.restart()
        await asyncio.to_thread(
            until,
            lambda: any(on(n, f"cat {root}/../ended 2>&1 && echo yes; true") == "yes\n" for n in (1, 2)),
        )
        assert [node.phase for node in (await bench.provider.observe(plan)).values()] == ["running", "exited"]

    run(pool_subject(tmp_path, 1, 2), tmp_path, work)


def test_a_host_that_is_off_is_silent_and_its_node_is_lost_once_it_is_back(tmp_path):
    async def work(bench):
        plan = await bench.plan()
        uid = (await bench.running(plan))[0].uid
        await asyncio.to_thread(lab, "halt", 4)
        try:
            await bench.until(plan, lambda nodes: nodes[0].phase is Phase.SILENT)
            await bench.restart()
            node = (await bench.provider.observe(plan))[0]
            assert (node.uid, node.phase) == (uid, Phase.SILENT) and "Connection refused" in node.reason
            with pytest.raises(Unreachable):
                await bench.remove(plan)
            with pytest.raises(NoCapacity, match="cannot be used"):
                await bench.plan()
        finally:
            await asyncio.to_thread(lab, "start", 4)
        node = (await bench.until(plan, lambda nodes: nodes[0].phase is Phase.EXITED))[0]
        assert node.uid == uid and "was rebooted" in node.reason

    run(pool_subject(tmp_path, 4), tmp_path, work)
    assert leftovers(4) == []


@pytest.mark.slow
def test_a_host_that_is_cut_off_is_silent_and_its_node_runs_on(tmp_path):
    async def work(bench):
        plan = await bench.plan()
        before = await bench.running(plan)
        lab("cut-off", 4)
        try:
            await bench.until(plan, lambda nodes: nodes[0].phase is Phase.SILENT)
        finally:
            lab("start", 4)
        await bench.until(plan, lambda nodes: nodes == before)

    run(pool_subject(tmp_path, 4), tmp_path, work)


def test_a_private_image_needs_its_login_and_leaves_none_behind(tmp_path):
    async def work(bench):
        wrong = await failure(bench, await bench.plan(registry_login=replace(LOGIN, password="wrong")))
        assert isinstance(wrong, InvalidRequest) and "SKYPILOT_DOCKER_" in str(wrong)
        plan = await bench.plan(registry_login=LOGIN)
        await bench.running(plan)
        assert (await bench.run(plan, "sh", "-c", "echo $PRIVATE")).stdout == b"yes\n"
        assert PASSWORD.encode() not in msgspec.json.encode(bench.provider.render(plan))
        assert on(3, f"grep -rlD skip -e {PASSWORD} -e '\"auth\"' /home/user; true") == ""

    on(3, "docker rmi -f 127.0.0.1:5000/private:1 2>&1; true")
    run(pool_subject(tmp_path, 3, image="docker:private:1"), tmp_path, work)
    assert leftovers(3) == []


def test_podman_serves_a_user_who_may_not_use_docker(tmp_path):
    async def work(bench):
        await bench.running(await sized(bench, gpus=1, login=LOGIN))
        plan = await sized(bench, gpus=2, login=LOGIN)
        root = (await bench.running(plan))[0].root
        assert (
            await bench.run(plan, "sh", "-c", "strings /proc/1/environ | grep ^GPU_ | sort")
        ).stdout == b"GPU_1=yes\nGPU_2=yes\n"
        assert await devices(bench, plan) == [b"0", b"1"]
        assert (await bench.run(plan, "sh", "-c", "echo $PRIVATE; touch /kept")).stdout == b"yes\n"
        await bench.retire(plan, root)
        assert b"autodown" in b"".join([part async for part in bench.provider.last_report(plan, 0)])
        await bench.provider.start(plan, [0])
        await bench.running(plan)
        assert (await bench.run(plan, "ls", "/kept")).code == 0

    run(pool_subject(tmp_path, 3, user="guest", image="docker:private:1"), tmp_path, work)
    assert leftovers(3, "guest") == []
    assert on(3, "su guest -c 'cd; podman ps -aq' 2>/dev/null") == ""


def test_docker_is_asked_for_the_claimed_gpus(tmp_path):
    async def work(bench):
        # The lab has no driver, so the container is made but cannot start.
        assert "NVIDIA Container Toolkit" in str(await failure(bench, await sized(bench, gpus=2)))
        assert '"DeviceIDs":["0","1"]' in on(3, "docker inspect -f '{{json .HostConfig}}' $(docker ps -aq)")

    run(pool_subject(tmp_path, 3, image="lab/busybox:1"), tmp_path, work)


def test_an_option_that_docker_refuses_is_the_failure(tmp_path):
    async def work(bench):
        assert "unknown flag: --no-such" in str(await failure(bench, await bench.plan()))

    config = {"docker": {"run_options": "--no-such thing"}}
    run(pool_subject(tmp_path, 3, image="lab/busybox:1", config=config), tmp_path, work)
    assert leftovers(3) == []


@pytest.mark.parametrize(
    ("spoil", "mend", "waiting", "error", "advice"),
    [
        (
            "gpasswd -d user docker",
            "gpasswd -a user docker",
            "access to the docker",
            AccessDenied,
            "docker group",
        ),
        (
            "mv /run/docker.sock /run/away.sock",
            "mv /run/away.sock /run/docker.sock",
            "for the docker daemon",
            NoCapacity,
            "Is the docker daemon running",
        ),
    ],
    ids=["group", "daemon"],
)
def test_docker_is_waited_for_over_new_logins(tmp_path, monkeypatch, spoil, mend, waiting, error, advice):
    async def work(bench):
        plan = await bench.plan()
        with monkeypatch.context() as patch:
            patch.setattr(containers, "ENGINE_TIMEOUT_S", 0)
            with pytest.raises(error, match=advice):
                await bench.provider.ensure(plan, [0])
        starting = asyncio.create_task(bench.running(plan))
        pending = (await bench.until(plan, bool))[0]
        assert pending.phase is Phase.PENDING and waiting in pending.reason
        on(3, mend)
        assert (await starting)[0].uid == pending.uid

    subject = pool_subject(tmp_path, 3, image="lab/busybox:1")
    on(3, spoil)
    try:
        run(subject, tmp_path, work)
    finally:
        on(3, f"{mend} 2>&1; true")
    until(lambda: leftovers(3) == [])
