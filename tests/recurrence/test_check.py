import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gru_research import Cell, CellFault, check_cell, sigmoid, tanh
from gru_research.recurrence.derivative import derivative_errors


@jax.custom_jvp
def mistaken(x):
    return jnp.tanh(x)


mistaken.defjvp(lambda x, t: (mistaken(*x), t[0]))


def plain(activation):
    return Cell("checked", lambda g, h: activation(g.input("h") + g.recur(h, "h")), ("h",))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (plain(lambda x: tanh(x - x.mean(0, keepdims=True))), "not what each sequence gives alone"),
        (plain(jnp.log), "not finite"),
        (plain(lambda x: jax.nn.softmax(x) + mistaken(x)), "not the derivative"),
        (Cell("fickle", lambda g, h: g.input(f"x{len(h)}")[0], ("h",)), "at some batch sizes"),
    ],
)
def test_faults_are_named(cell, message):
    with pytest.raises(CellFault, match=message):
        check_cell(cell, 4)


def test_a_cell_is_checked_only_at_states_that_it_can_reach_and_is_told_what_was_skipped():
    def mean(g, h, total, weight):
        i, z = g.input("i", "z")
        total, weight = sigmoid(h) * total + jnp.exp(i) * z, sigmoid(h) * weight + jnp.exp(i)
        return total / jnp.sqrt(weight), total, weight

    report = check_cell(Cell("mean", mean, ("h", "total", "weight")), 4)
    assert max(report.values()) < 0.02 and "derivative" not in report.skipped
    assert "skipped associative: the update of mean is not" in str(report)


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (lambda x: x * lax.stop_gradient(x), True),
        (lambda x: x + jax.jit(lax.stop_gradient)(jnp.round(x) - x), True),
        (lambda x: lax.fori_loop(0, 2, lambda _, x: x * lax.stop_gradient(x), x), True),
        (lambda x: jax.nn.relu(x) + jax.nn.log_softmax(x), True),
        (lambda x: jnp.tanh(x.astype(jnp.float32)), True),
        (lambda x: mistaken(x) * lax.stop_gradient(x), False),
    ],
)
def test_a_stopped_gradient_counts_as_a_constant_and_hides_no_mistake(function, right):
    (error,) = derivative_errors(lambda point: function(point["x"]), {"x": np.linspace(-2, 2, 9)}).values()
    assert (error < 1e-3) == right
