"""What the planner gives up, at a GPU's rates."""

import pytest

from cudnn_guard.memory import planner
from cudnn_guard.memory.budget import Budget, Need
from cudnn_guard.memory.planner import Candidate, Cost, Limit, Profile
from cudnn_guard.memory.rates import Rates

MB = 10**6
RATES = Rates(memory=3e9, bus=5e7, single=5e10, half=6e11, calls=200)


def layers(milliseconds=20.0, ops=100, product=1.0, nbytes=100 * MB):
    """Ten, each of which saves an activation's result, a product's and one that has no recipe."""
    candidates = [
        Candidate(3 * nbytes * (layer + 1), nbytes, Cost(time, [(op, nbytes)], 0))
        for layer in range(10)
        for op, time in (("gelu", 0.05), ("mm", product))
    ]
    return Profile(1, 30 * nbytes, ops, milliseconds, nbytes, candidates)


def choose(profile, share, may_offload=True, rates=RATES):
    return planner.choose(profile, [Limit(profile.total, (1 - share) * profile.total)], rates, may_offload)


def test_cheap_recipes_come_first():
    policy = choose(layers(), 0.29)
    assert set(policy.ops) == {"gelu"} and not policy.offload and policy.recompute == 900 * MB


def test_then_what_the_bus_moves_beside_the_pass_and_then_dear_recipes():
    hidden, dear = choose(layers(), 0.5), choose(layers(), 0.8)
    assert set(hidden.ops) == {"gelu"} and hidden.offload == 500 * MB and not hidden.wants_room
    assert set(dear.ops) == {"gelu", "mm"} and 500 * MB < dear.offload < 1300 * MB
    assert dear.recompute == dear.dearest + 1000 * MB


def test_a_recipe_that_is_dearer_than_the_bus_is_not_used_and_the_optimizers_state_is_asked_for():
    policy = choose(layers(milliseconds=5.0, ops=20, product=10.0), 0.8)
    assert set(policy.ops) == {"gelu"} and policy.wants_room >= 900 * MB


def test_without_host_memory_any_recipe_will_do():
    policy = choose(layers(product=10.0), 0.6, may_offload=False)
    assert policy.recompute == 1800 * MB and not (policy.offload or policy.wants_room) and policy.ops is None


def test_where_the_gpu_waits_for_python_small_tensors_are_copied_rather_than_recorded():
    policy = choose(layers(milliseconds=0.1, ops=1000, product=0.01, nbytes=10 * MB), 0.3)
    assert policy.offload == pytest.approx(90 * MB) and not policy.recompute


def test_an_early_peak_is_served_by_early_tensors():
    profile = layers()
    policy = planner.choose(profile, [Limit(600 * MB, 200 * MB)], RATES, may_offload=False)
    assert policy.recompute == 400 * MB and policy.dearest == 200 * MB


def test_what_is_learnt_serves_other_sizes_and_other_room():
    def given_up(size, room):
        budget.begin(size, None, measures=False)
        policy, _ = budget.plan_pass(room * MB, RATES, may_offload=True)
        return (policy.recompute + policy.offload) / MB

    budget = Budget()
    budget.note_profile(Profile(**{**vars(layers()), "size": 10}))
    budget.note_need(Need(saved=300 * MB, spare=500 * MB))
    assert 1000 <= given_up(10, 2500) <= 1200 and 2000 <= given_up(10, 1500) <= 2200
    assert 400 <= given_up(8, 2500) <= 600 and given_up(5, 2500) == given_up(10, 4000) == 0


def test_a_watched_pass_has_shown_that_it_fits_only_when_its_graph_has_ended():
    budget, graphs = Budget(), []
    for _ in range(3):
        budget.begin(1, None, measures=False)
        graphs.append(Budget())
        budget.note_pass(graphs[-1])
        assert budget.watched
    graphs.clear()
    budget.begin(1, None, measures=False)
    assert not budget.watched


def test_a_pass_that_is_short_for_the_first_time_without_a_watch_leaves_more_room():
    def resident(rooms):
        budget = Budget(profile=Profile(total=1000, ops=10, milliseconds=1.0))
        for watched, room in rooms:
            budget.begin(1, None, measures=False)
            budget.watched = watched
            _, limits = budget.plan_pass(room, RATES, may_offload=True)
        return limits[0].resident

    assert resident([(True, 2000), (False, 400)]) == resident([(True, 900), (False, 400)]) - 100
