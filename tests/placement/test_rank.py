import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skyhop.placement.offers import Offer
from skyhop.placement.plan import Access, ClusterPlan
from skyhop.placement.rank import Refusal, fit, place, rank, shape
from skyhop.spec.errors import ResourcesMismatchError
from skyhop.spec.task import parse_task

A = Offer("kubernetes", "a", cpus=16, memory_gb=64, accelerator="L4", accelerator_count=4)
B = Offer("kubernetes", "b", cpus=64, memory_gb=512, accelerator="H100", accelerator_count=8)
SMALL = Offer("kubernetes", "c", cpus=2, memory_gb=3, accelerator="L4", accelerator_count=4)
UNSEEN = Offer("kubernetes", "d", any_accelerator=True)


def task(**resources):
    return parse_task({"run": "true", "resources": resources}).dag.tasks[0]


def ranked(offers, **resources):
    asked = task(**resources)
    return rank(asked.resources, offers, ordered=asked.resources_ordered)


@pytest.mark.parametrize(
    ("offers", "resources", "expected"),
    [
        ([A, B], {}, ["a cpus=2, mem=2", "b cpus=2, mem=2"]),
        ([A, B], {"infra": "k8s/b", "cpus": "3+", "memory": "2x"}, ["b cpus=3, mem=6"]),
        ([A, B], {"accelerators": "L4:0.5"}, ["a gpus=L4:1, cpus=4, mem=16"]),
        ([A, B], {"accelerators": "40GB+:2"}, ["b gpus=H100:2, cpus=8, mem=32"]),
        ([SMALL], {"accelerators": "L4:4"}, ["c gpus=L4:4, cpus=1, mem=1.5"]),
        ([UNSEEN], {"accelerators": "B200"}, ["d gpus=B200:1, cpus=4, mem=16"]),
    ],
)
def test_offers_are_cut_to_size(offers, resources, expected):
    assert [
        f"{choice.offer.region} {shape(choice)}" for choice in ranked(offers, **resources).choices
    ] == expected


def test_a_list_of_accelerators_beats_the_order_of_places_and_a_map_does_not():
    assert ranked([A, B], accelerators=["H100", "L4"]).choices[0].offer == B
    assert ranked([A, B], accelerators={"H100": 1, "L4": 1}).choices[0].offer == A


@pytest.mark.parametrize(
    ("resources", "reason"),
    [
        ({"accelerators": "L4:8"}, "no node has L4:8; the most on one node is L4:4"),
        ({"accelerators": "L40S"}, "no node has L40S:1"),
        ({"cpus": 17}, "the largest has 16 CPUs"),
        ({"memory": 65}, "65 GB"),
        ({"use_spot": True}, "no spot"),
    ],
)
def test_a_place_that_cannot_serve_says_why(resources, reason):
    ranking = ranked([A], **resources)
    assert ranking.choices == []
    assert reason in ranking.reasons[0].why


@settings(derandomize=True, deadline=None)
@given(cpus=st.none() | st.integers(1, 80), memory=st.none() | st.integers(1, 600), gpus=st.integers(0, 9))
def test_every_place_gives_what_was_asked_within_its_means_or_a_reason(cpus, memory, gpus):
    ranking = ranked([A, B, SMALL], cpus=cpus, memory=memory, accelerators=f"L4:{gpus}" if gpus else None)
    for choice in ranking.choices:
        assert 0 < choice.cpus == (cpus or choice.cpus) <= choice.offer.cpus
        assert 0 < choice.memory_gb == (memory or choice.memory_gb) <= choice.offer.memory_gb
        assert choice.accelerator_count == gpus <= choice.offer.accelerator_count
    answered = [place(choice.offer) for choice in ranking.choices] + [
        f"{r.provider}/{r.region}" for r in ranking.reasons
    ]
    assert sorted(answered) == ["kubernetes/a", "kubernetes/b", "kubernetes/c"]


def test_a_refusal_rules_out_its_scope_and_shape_only():
    in_a, in_b = ranked([A, B]).choices
    assert [Refusal("kubernetes", "a", None, "region", "").covers(each) for each in (in_a, in_b)] == [
        True,
        False,
    ]
    assert Refusal("kubernetes", "a", None, "provider", "").covers(in_b)
    assert not Refusal("kubernetes", "a", None, "region", "", "cpus=9, mem=9").covers(in_a)


def test_a_task_fits_a_cluster_or_is_told_what_differs():
    [choice] = ranked([A], accelerators="L4:2", image_id="docker:x").choices
    plan = ClusterPlan("i", "c", 0, "dev", "me", 2, choice, Access())
    assert fit(task(accelerators=["H100", "L4"]).resources, 1, plan, is_launch=True).accelerator.name == "L4"
    assert fit(task(image_id="x").resources, 2, plan, is_launch=True).accelerator is None
    assert fit(task(cpus=99).resources, 1, plan, is_launch=False).cpus.value == 99
    for resources, nodes, word in [
        ({}, 3, "3 nodes"),
        ({"cpus": 99}, 1, "99 CPUs"),
        ({"infra": "local"}, 1, "local"),
    ]:
        with pytest.raises(ResourcesMismatchError, match=word):
            fit(task(**resources).resources, nodes, plan, is_launch=True)
