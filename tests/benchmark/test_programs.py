import pytest

from tests.benchmark import programs

GIB = 2**30


def measured(ends, held=(0, 0, 0, 0, 0), result=(1.0, 2.0)):
    return {"ends": ends, "held": held, "result": result, "exact": True, "peak": 10 * GIB, "bandwidth": GIB}


def test_the_figures_of_a_run():
    bare, slow = measured([2, 3, 4, 5, 6]), measured([9, 11, 13, 15, 17], result=(1.0, 2.5))
    figures = programs.compare(bare, slow)
    assert (figures["time"], figures["settling_s"], figures["equal"]) == (2, 6, False)


@pytest.mark.parametrize(
    ("name", "held", "limit"),
    [
        ("full_finetune_adamw", [9] * 5, 3),
        ("leak_appended_outputs", [2, 4, 6, 8, 10], 4 / 3),
        ("dpo_accelerate", [5] * 5, 1),
    ],
)
def test_the_limit_of_the_bus(name, held, limit):
    bare = measured([1, 2, 3, 4, 5], [each * GIB for each in held])
    assert programs.bus_limit(name, bare)["bus_limit"] == pytest.approx(limit)
