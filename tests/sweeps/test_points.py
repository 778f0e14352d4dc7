import pytest

from gru_research import Range, UserError, grid, matched, preset, product, random_search, zipped
from gru_research.sweeps.sizes import ParameterCounter


def test_grids_zips_and_products():
    assert grid({"a": [1, 2], "b": range(2)}) == [{"a": a, "b": b} for a in (1, 2) for b in (0, 1)]
    pairs = zipped({"a": [1, 2], "b": ["x", "y"]})
    assert product(pairs, [{"c": 0}]) == [{"a": 1, "b": "x", "c": 0}, {"a": 2, "b": "y", "c": 0}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: grid({"model.cell": "gru"}), "Give a list"),
        (lambda: grid({"seed": []}), "is empty"),
        (lambda: zipped({"a": [1], "b": [1, 2]}), "a has 1, b has 2"),
        (lambda: product([{"a": 1}], [{"a": 2}]), "both set a"),
        (lambda: product({"seed": [0, 1]}), "takes sweeps"),
        (lambda: Range(0, 1, log=True), "0 < low"),
        (lambda: Range(0.5, 3, whole=True), "whole"),
        (lambda: matched(preset("adding"), [{"model.hidden_size": 3}], 100), "must not set"),
        (lambda: matched(preset("adding"), [{}], 2), "No model.hidden_size"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_random_search_keeps_its_points_as_it_grows():
    space = {"rate": Range(1e-4, 1, log=True), "layers": Range(1, 3, whole=True), "cell": ["gru", "lstm"]}
    points = random_search(space, 400, seed=1)
    assert random_search(space, 5, seed=1) == points[:5] != random_search(space, 5, seed=2)
    assert [p["rate"] for p in random_search({"new": [0, 1], **space}, 400, seed=1)] == [p["rate"] for p in points]
    assert {p["layers"] for p in points} == {1, 2, 3}
    assert all(1e-4 <= p["rate"] <= 1 for p in points)
    assert 160 < sum(p["rate"] < 1e-2 for p in points) < 240


def test_matched_picks_the_nearest_width():
    config, counter = preset("adding"), ParameterCounter()
    gru, lstm = matched(config, grid({"model.cell": ["gru", "lstm"]}), 2000)
    assert gru["model.hidden_size"] > lstm["model.hidden_size"]
    for point in (gru, lstm):
        below, chosen, above = (
            abs(counter.count(config.override(point), point["model.hidden_size"] + k) - 2000) for k in (-1, 0, 1)
        )
        assert chosen <= min(below, above)
