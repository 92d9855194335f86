"""Which axes of a weight make its matrices, and viewing a weight as those matrices."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from funcopt._base import checks, numerics, pytrees
from funcopt._base.pytrees import Tree

T = TypeVar("T")


class _Convention(threading.local):
    inputs_first = False


convention = _Convention()
"""The order of the axes of a weight that was given none. torch has its outputs first."""


@contextlib.contextmanager
def inputs_first() -> Iterator[None]:
    """Within this, such a weight is taken for one of Flax's, as optax takes it."""
    before, convention.inputs_first = convention.inputs_first, True
    try:
        yield
    finally:
        convention.inputs_first = before


class MuonDimensionNumbers(NamedTuple):
    """The axes of a weight that make a matrix's inputs and its outputs. Others count matrices.

    The default fits `nn.Linear`. For `nn.Conv2d`, pass `reduction_axis=(1, 2, 3)`; for a stack of
    experts, `MuonDimensionNumbers(2, 1)`; and for Flax's layout, `MuonDimensionNumbers(0, 1)`.

    >>> numbers = {"conv": fo.contrib.MuonDimensionNumbers((1, 2, 3), 0), "bias": None}
    >>> tx = fo.contrib.muon(0.02, muon_weight_dimension_numbers=numbers)
    >>> state = tx.init({"conv": torch.ones(8, 3, 2, 2), "bias": torch.ones(8)})
    >>> fo.tree.get(state, "MuonState").mu["conv"].shape
    torch.Size([8, 3, 2, 2])
    """

    reduction_axis: Sequence[int] | int = 1
    output_axis: Sequence[int] | int = 0


@dataclass(frozen=True)
class MatrixAxes:
    """`MuonDimensionNumbers` with blocks. It is what `matrix_layout` gives for each matrix.

    Attributes:
        reduction_axis: The axis, or axes, of the inputs.
        output_axis: Those of the outputs.
        blocks: The number of equal parts of the outputs that are treated apart, or a pair: the
            parts of the outputs, and of the inputs. The first axis of a side is the one cut.

    >>> tx = fo.contrib.soap(1e-3, {"qkv": fo.contrib.MatrixAxes(blocks=3)})
    >>> [x.shape for x in fo.tree.get(tx.init({"qkv": torch.ones(12, 5)}), "factors")["qkv"]]
    [torch.Size([3, 4, 4]), torch.Size([3, 5, 5])]
    """

    reduction_axis: Sequence[int] | int = 1
    output_axis: Sequence[int] | int = 0
    blocks: Sequence[int] | int = 1


class MatrixLayout(dict[str, Any]):
    """The dict that `matrix_layout` returns. It remembers the model's shapes, to refuse another's.

    `Optimizer` takes from its model the names of parameters that come with none. A new one has None
    for every parameter, for you to fill in.

    >>> fo.contrib.MatrixLayout(torch.nn.Linear(2, 2))
    {'weight': None, 'bias': None}
    """

    def __init__(self, model: nn.Module) -> None:
        params = dict(model.named_parameters())
        super().__init__(dict.fromkeys(params))
        # Pickles hold these names.
        self._shapes = {name: tuple(p.shape) for name, p in params.items()}
        self._frozen = {name for name, p in params.items() if not p.requires_grad}
        self._model = weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key != "_model"}


@dataclass(frozen=True)
class Matrices:
    """A leaf's axes, checked and counted from the front. `blocks` are (outputs, inputs).

    The two sides keep their order in memory, so that nothing is transposed.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: tuple[int, int] = (1, 1)

    @property
    def inputs_first(self) -> bool:
        return self.inputs <= self.outputs

    def fans(self, shape: Sequence[int]) -> tuple[int, int]:
        """The inputs and the outputs of one matrix."""
        fan_in, fan_out = [math.prod([shape[a] for a in x]) for x in (self.inputs, self.outputs)]
        return fan_in // self.blocks[1], fan_out // self.blocks[0]

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        """That of `view`: one matrix, or a batch of them."""
        others = [whole[axis] for axis in self._order(len(whole))[: self._others(len(whole))]]
        stacked = len(others) > 0 or self.blocks != (1, 1)
        batch = [math.prod([*others, *self.blocks])] if stacked else []
        return *batch, *self._in_order(*self.fans(whole))

    def is_plain(self, x: Tensor) -> bool:
        """Whether the leaf is its one matrix as it stands."""
        return x.ndim == 2 and len(self.inputs) == len(self.outputs) == 1 and self.blocks == (1, 1)

    def view(self, x: Tensor) -> Tensor:
        if self.is_plain(x):
            return x
        shape, arranged = self.shape(x.shape), x.permute(self._order(x.ndim))
        down, across = self._in_order(self.blocks[1], self.blocks[0])
        if across > 1:
            arranged = arranged.reshape(-1, down, shape[-2], across, shape[-1]).transpose(2, 3)
        return arranged.reshape(shape)

    def restore(self, matrices: Tensor, like: Tensor) -> Tensor:
        """The reverse of `view`."""
        if self.is_plain(like):
            return matrices
        order = self._order(like.ndim)
        down, across = self._in_order(self.blocks[1], self.blocks[0])
        if across > 1:
            matrices = matrices.reshape(-1, down, across, *matrices.shape[-2:]).transpose(2, 3)
        arranged = matrices.reshape([like.shape[axis] for axis in order])
        return arranged.permute([order.index(axis) for axis in range(like.ndim)])

    def _in_order(self, of_inputs: T, of_outputs: T) -> tuple[T, T]:
        return (of_inputs, of_outputs) if self.inputs_first else (of_outputs, of_inputs)

    def _others(self, ndim: int) -> int:
        return ndim - len(self.inputs) - len(self.outputs)

    def _order(self, ndim: int) -> list[int]:
        rows, columns = self._in_order(self.inputs, self.outputs)
        return [*[axis for axis in range(ndim) if axis not in (*rows, *columns)], *rows, *columns]


def checked(axes: MatrixAxes, x: Tensor, leaf: Callable[[], str], name: str) -> Matrices:
    """The user's axes for the leaf `x`, which errors call `leaf()`."""
    inputs = checks.axes("reduction_axis", axes.reduction_axis)
    both = checks.axes_of_leaf(
        name, (*inputs, *checks.axes("output_axis", axes.output_axis)), x, leaf
    )
    inputs, outputs = both[: len(inputs)], both[len(inputs) :]
    given = axes.blocks if isinstance(axes.blocks, (tuple, list)) else (axes.blocks, 1)
    if len(given) != 2 or not all([type(n) is int and n >= 1 for n in given]):
        raise ValueError(
            f"{leaf()} is to be split into {axes.blocks!r} blocks. Pass a whole number of at least "
            "1, or a pair of them for the outputs and the inputs."
        )
    for count, side, word in zip(given, (outputs, inputs), ("outputs", "inputs")):
        size = x.shape[side[0]] if side else 1
        if size % count:
            raise ValueError(
                f"{leaf()} has shape {tuple(x.shape)}, and {count} blocks do not divide the {size} "
                f"of its {word}. Pass a divisor of {size}."
            )
    return Matrices(inputs, outputs, (given[0], given[1]))


_ANEW = "Call contrib.matrix_layout on this model, and pass the parameters with their names."


@dataclass(frozen=True, eq=False)
class ByName:
    """A `MatrixLayout`, as a function of parameters whose model may have been wrapped."""

    entries: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    needed: list[str]
    allow_unused: bool = False

    def __call__(self, tree: Tree) -> Tree:
        def known(keys: tuple[Any, ...]) -> str:
            name = pytrees.dotted(keys)
            return name if name in self.entries else pytrees.bare(name)

        leaves, spec = pytrees.flatten(tree)
        names = [known(keys) for keys in pytrees.key_paths(tree)]
        for index, (name, x) in enumerate(zip(names, leaves)):
            if not numerics.is_inexact(x):
                continue
            if name not in self.entries:
                raise ValueError(
                    f"{pytrees.leaf_name('params', spec, index)} is not in the layout. {_ANEW} For "
                    "a group from outside the model, `layout` False picks AdamW."
                )
            if self.entries[name] is not None and tuple(x.shape) != self.shapes[name]:
                raise ValueError(
                    f"{pytrees.leaf_name('params', spec, index)} has shape {tuple(x.shape)}, but "
                    f"the layout was made for {self.shapes[name]}. {_ANEW}"
                )
        present = {known(keys) for keys in pytrees.key_paths(tree, with_masked=True)}
        for name in () if self.allow_unused else self.needed:
            if name not in present:
                raise ValueError(f"The layout has {name!r}, but the parameters do not. {_ANEW}")
        return pytrees.unflatten(spec, [self.entries.get(name) for name in names])


def by_name(layout: Any) -> Any:
    """What a stage keeps of the user's layout."""
    if isinstance(layout, nn.Module):
        raise TypeError("The layout is a model. Pass contrib.matrix_layout(model).")
    if not isinstance(layout, MatrixLayout):
        return layout
    if unknown := [name for name in layout if name not in layout._shapes]:
        raise ValueError(
            f"The layout was given {pytrees.some(unknown)}, which its model lacks. The names are "
            f"{pytrees.some(list(layout._shapes))}."
        )
    spelt = {name: pytrees.bare(name) for name in layout}
    if len(set(spelt.values())) < len(spelt):  # a wrapper's name is all that tells two apart
        spelt = {name: name for name in layout}
    return ByName(
        {spelt[name]: axes for name, axes in layout.items()},
        {spelt[name]: layout._shapes[name] for name in layout},
        [spelt[n] for n, axes in layout.items() if axes is not None and n not in layout._frozen],
    )


def as_leaves(node: Any, name: str) -> Any:
    if pytrees.is_named_tuple(node) and node._fields == MuonDimensionNumbers._fields:  # or optax's
        return MatrixAxes(node[0], node[1])
    if node is None or isinstance(node, (Matrices, MatrixAxes, bool)):
        return node
    if pytrees.children(node) is None:
        held = node if isinstance(node, int) else f"a {type(node).__name__}"
        raise TypeError(
            f"`{name}` holds {held}. Give each weight a MuonDimensionNumbers (in galore, a "
            "GaLoreDimensionNumbers), or None if it is no matrix, or pass a mask or "
            "contrib.matrix_layout(model)."
        )
    return pytrees.map_fields(lambda _, child: as_leaves(child, name), node)


def matrices_of(layout: Any, tree: Tree, name: str = "dimension_numbers") -> list[Any]:
    """Each leaf's `Matrices`, or None where `layout` gives it none."""
    leaves, spec = pytrees.flatten(tree)
    given: Any = [True] * len(leaves)
    if layout is not None:
        is_tree = isinstance(layout, dict) or not callable(layout)  # Dynamo cannot ask a dict
        given = as_leaves(layout if is_tree else layout(tree), name)
        given = pytrees.broadcast_prefix(given, tree, name)
    usual = Matrices((0,), (1,)) if convention.inputs_first else Matrices((1,), (0,))
    found: list[Any] = []
    for index, (axes, x) in enumerate(zip(given, leaves)):
        if not numerics.is_inexact(x):
            found.append(None)
        elif isinstance(axes, MatrixAxes):
            leaf = functools.partial(pytrees.leaf_name, "params", spec, index)
            found.append(checked(axes, x, leaf, name))
        elif isinstance(axes, Matrices):
            found.append(axes)
        else:
            found.append(usual if axes is True and x.ndim == 2 else None)
    return found
