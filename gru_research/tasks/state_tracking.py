"""State tracking: the answer is a function of the state that a finite automaton has reached."""

import abc
import itertools
from typing import Any, ClassVar, Literal

import numpy as np

from gru_research.core.errors import UserError
from gru_research.data.batches import Batch
from gru_research.tasks.sequences import SMALL, Symbolic, batch_of, require_at_least
from gru_research.training.task import task

Supervision = Literal["prefixes", "last"]


class Automaton(Symbolic):
    """Reads random symbols from the state 0.

    A prefix of a sequence is itself an example, and the model reads forward, so one row of `data.length` steps holds
    an example of every length. Scoring them all gives the expected loss of drawing one, with less noise.

    Attributes:
        states: How many there are.
        supervision: The option of that name. With "last", a training row has one drawn length and one answer.
    """

    states: int
    supervision: Supervision

    @abc.abstractmethod
    def advance(self, state: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        """The next state, element by element."""

    def alphabet(self, step: int) -> np.ndarray:
        """The symbols that are equally likely at that step, from 0."""
        return np.arange(self.input_size)

    def answer(self, state: np.ndarray) -> np.ndarray:
        """The class of each state."""
        return state

    def draw(self, rng: np.random.Generator, rows: int, training: bool) -> Batch:
        inputs, targets, weights = np.zeros((3, rows, self.steps), int)
        state, lots = np.zeros(rows, int), rng.random((self.steps, rows))
        for step in range(self.steps):
            alphabet = self.alphabet(step)
            inputs[:, step] = alphabet[(lots[step] * len(alphabet)).astype(int)]
            state = self.advance(state, inputs[:, step])
            targets[:, step] = self.answer(state)
        if training and self.supervision == "last":
            weights[np.arange(rows), rng.choice(self.lengths(training), rows) - 1] = 1
        else:
            weights[:, self.lengths(training) - 1] = 1
        return batch_of(inputs, targets, weights)

    def chance(self) -> float:
        """The probability of the likeliest answer, which short sequences make more than one in `output_size`."""
        states, likeliest = np.arange(self.states), []
        probability = (states == 0).astype(float)
        for step in range(self.steps):
            alphabet = self.alphabet(step)
            reached = np.flatnonzero(probability)
            following = self.advance(reached[:, None], alphabet[None, :])
            shares = np.repeat(probability[reached] / len(alphabet), len(alphabet))
            probability = np.bincount(following.ravel(), shares, self.states)
            likeliest.append(np.bincount(self.answer(states), probability).max())
        return float(np.mean([likeliest[length - 1] for length in self.lengths(training=False)]))


@task
class Parity(Automaton):
    """Say whether a string of bits has an odd number of ones.

    The parity check of Deletang et al. 2023.
    """

    name = "parity"
    preset: ClassVar = {**SMALL, "data.length": 40, "model.hidden_size": 32, "train.steps": 1000}
    input_size = output_size = states = 2

    def __init__(self, *, shortest: int | None = None, supervision: Supervision = "prefixes") -> None:
        self.shortest, self.supervision = shortest, supervision

    def advance(self, state: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return state ^ symbol


@task
class Cycle(Automaton):
    """Give the place on a cycle after steps back, steps forward and pauses.

    The cycle navigation of Deletang et al. 2023. The cycle has `modulus` places, and the symbols 0, 1 and 2 move by
    -1, 0 and 1.
    """

    name = "cycle"
    # In as many steps under Adam, a GRU learns only the training lengths.
    preset: ClassVar = {**SMALL, "data.length": 40, "optimizer.name": "muon", "train.steps": 2500}
    input_size = 3

    def __init__(self, *, modulus: int = 5, shortest: int | None = None, supervision: Supervision = "prefixes") -> None:
        require_at_least(2, modulus=modulus)
        self.output_size = self.states = modulus
        self.shortest, self.supervision = shortest, supervision

    def advance(self, state: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return (state + symbol - 1) % self.states


@task
class ModularArithmetic(Automaton):
    """Evaluate an expression such as 1 + 2 * 3 - 4, modulo 5.

    The modular arithmetic without brackets of Deletang et al. 2023: products come before sums. The ids are the numbers
    under `modulus`, then +, - and *. An expression has an odd length, so an even one stands for that before it.
    """

    name = "modular_arithmetic"
    preset: ClassVar = {**SMALL, "data.length": 40, "train.steps": 5000}

    def __init__(self, *, modulus: int = 5, shortest: int | None = None, supervision: Supervision = "prefixes") -> None:
        require_at_least(2, modulus=modulus)
        self.modulus, self.shortest, self.supervision = modulus, shortest, supervision
        self.input_size, self.output_size, self.states = modulus + 3, modulus, modulus**2

    @property
    def steps(self) -> int:
        return _odd(self.config.data.length)

    def lengths(self, training: bool) -> np.ndarray:
        return np.unique(_odd(super().lengths(training)))

    def alphabet(self, step: int) -> np.ndarray:
        return np.arange(self.modulus, self.input_size) if step % 2 else np.arange(self.modulus)

    def _parts(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sum of the finished terms, and the product so far of the last term, which is 1 in the state 0."""
        return state // self.modulus, state % self.modulus + 1

    def advance(self, state: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        total, product = self._parts(state)
        plus, minus = symbol == self.modulus, symbol == self.modulus + 1
        total = np.where(plus | minus, total + product, total)
        product = np.where(symbol < self.modulus, product * symbol, product)
        # A new term starts as its sign.
        product = np.where(plus, 1, np.where(minus, -1, product))
        return total % self.modulus * self.modulus + (product - 1) % self.modulus

    def answer(self, state: np.ndarray) -> np.ndarray:
        total, product = self._parts(state)
        return (total + product) % self.modulus


def _odd(length: Any) -> Any:
    return length - 1 + length % 2


@task
class S5(Automaton):
    """Compose permutations of five items.

    The word problem of Merrill et al. 2024. A symbol is a permutation that moves at most `moved` items: 2 gives the
    ten swaps and the identity, and 5 all 120, as in the paper. Symbols and answers are each numbered in
    lexicographic order.
    """

    name = "s5"
    preset: ClassVar = {**SMALL, "data.length": 16, "train.steps": 5000}
    output_size = states = 120

    def __init__(self, *, moved: int = 2, shortest: int | None = None, supervision: Supervision = "prefixes") -> None:
        if not 2 <= moved <= 5:
            raise UserError(f"data.options.moved must be from 2 to 5, not {moved}.")
        orders = list(itertools.permutations(range(5)))
        number = {order: k for k, order in enumerate(orders)}
        moves = [move for move in orders if sum(item != place for place, item in enumerate(move)) <= moved]
        self._next = np.array([[number[tuple(order[place] for place in move)] for move in moves] for order in orders])
        self.input_size, self.shortest, self.supervision = len(moves), shortest, supervision

    def advance(self, state: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return self._next[state, symbol]
