"""Tensors that stay on disk while they are cut and joined."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.io.messages import RunError

Shape = tuple[int, ...]
_MAX_PARTS = 2**16
_OFFSET = attrgetter("offset")


class Tile(NamedTuple):
    offset: Shape
    shape: Shape
    load: Callable[[], Tensor]


@dataclass(frozen=True, eq=False)
class Tiled:
    """A tensor made of tiles that do not overlap. It is zero where there is none. Only `load` reads anything."""

    shape: Shape
    dtype: torch.dtype
    tiles: tuple[Tile, ...] = ()

    @staticmethod
    def lazy(shape: Sequence[int], dtype: torch.dtype, load: Callable[[], Tensor]) -> "Tiled":
        return Tiled(tuple(shape), dtype, (Tile((0,) * len(shape), tuple(shape), load),))

    @staticmethod
    def of(tensor: Tensor) -> "Tiled":
        return Tiled.lazy(tensor.shape, tensor.dtype, lambda: tensor)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def load(self) -> Tensor:
        """The result may be a view of a mapped file, which writing to it does not change."""
        if len(self.tiles) == 1 and self.tiles[0].shape == self.shape:
            return self.tiles[0].load()
        is_covered = sum(math.prod(tile.shape) for tile in self.tiles) == self.numel
        whole = (torch.empty if is_covered else torch.zeros)(self.shape, dtype=self.dtype, device="cpu")
        for offset, shape, load in self.tiles:
            whole[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))] = load()
        return whole

    def bands(self) -> Iterator[Tensor]:
        """Runs of whole rows, in order, which are as short as the tiles allow. So a flat buffer is never all loaded."""
        if not self.shape or any(tile.shape[1:] != self.shape[1:] for tile in self.tiles):
            yield self.load()
            return
        row = 0
        for tile in self._sorted_tiles:
            if tile.offset[0] > row:
                yield Tiled((tile.offset[0] - row, *self.shape[1:]), self.dtype).load()
            yield tile.load()
            row = tile.offset[0] + tile.shape[0]
        if row < self.shape[0]:
            yield Tiled((self.shape[0] - row, *self.shape[1:]), self.dtype).load()

    def narrow(self, axis: int, start: int, length: int) -> "Tiled":
        """Past the end there are zeros."""
        if (start, length) == (0, self.shape[axis]):
            return self
        tiles = []
        for offset, shape, load in self._tiles_within(start, length) if len(self.shape) == 1 else self.tiles:
            first = max(start, offset[axis])
            last = min(start + length, offset[axis] + shape[axis])
            if first < last:
                part = _narrowed(load, axis, first - offset[axis], last - first)
                tiles.append(Tile(_with(offset, axis, first - start), _with(shape, axis, last - first), part))
        return Tiled(_with(self.shape, axis, length), self.dtype, tuple(tiles))

    def _tiles_within(self, start: int, length: int) -> Sequence[Tile]:
        """Of a flat tensor. An optimizer's buffer may have a tile for each parameter, and is cut once for each."""
        first = bisect_right(self._sorted_tiles, (start,), key=_OFFSET) - 1
        return self._sorted_tiles[max(first, 0) : bisect_left(self._sorted_tiles, (start + length,), key=_OFFSET)]

    @cached_property
    def _sorted_tiles(self) -> list[Tile]:
        return sorted(self.tiles, key=lambda tile: (tile.offset, tile.shape))

    def box(self, starts: Sequence[int], sizes: Sequence[int]) -> "Tiled":
        """`narrow`, along every axis."""
        part = self
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            part = part.narrow(axis, start, size)
        return part

    def chunk(self, count: int, axis: int = 0) -> list["Tiled"]:
        size = self.shape[axis] // count
        return [self.narrow(axis, index * size, size) for index in range(count)]

    def unbind(self) -> list["Tiled"]:
        if self.shape[0] > _MAX_PARTS:  # a tensor with an empty axis can claim any number, in a file of no size
            raise RunError(f"A {list(self.shape)} tensor is over the limit of {_MAX_PARTS:,} layers or experts.")
        rows: list[list[Tile]] = [[] for _ in range(self.shape[0])]
        for offset, shape, load in self.tiles:
            for row in range(shape[0]):
                rows[offset[0] + row].append(Tile(offset[1:], shape[1:], _selected(load, row)))
        return [Tiled(self.shape[1:], self.dtype, tuple(tiles)) for tiles in rows]

    def reshape(self, *shape: int) -> "Tiled":
        return Tiled.lazy(shape, self.dtype, lambda: self.load().reshape(shape))


def cat(parts: Sequence[Tiled], axis: int = 0) -> Tiled:
    tiles = []
    start = 0
    for part in parts:
        tiles += [tile._replace(offset=_with(tile.offset, axis, tile.offset[axis] + start)) for tile in part.tiles]
        start += part.shape[axis]
    return Tiled(_with(parts[0].shape, axis, start), parts[0].dtype, tuple(tiles))


def stack(parts: Sequence[Tiled]) -> Tiled:
    return cat([part.reshape(1, *part.shape) for part in parts])


def weave(parts: Sequence[Tiled], count: int, axis: int = 0) -> Tiled:
    """Cut each part in `count`, and take a piece of each in turn: `aabb` and `AB` give `aaAbbB` for a count of 2."""
    turns = zip(*(part.chunk(count, axis) for part in parts), strict=True)
    return cat([piece for turn in turns for piece in turn], axis)


def unweave(whole: Tiled, sizes: Sequence[int], count: int, axis: int = 0) -> list[Tiled]:
    """The parts, of `sizes` along `axis`, that `weave` made `whole` of."""
    turns = whole.chunk(count, axis)
    parts = []
    start = 0
    for size in sizes:
        parts.append(cat([turn.narrow(axis, start, size // count) for turn in turns], axis))
        start += size // count
    return parts


def first_of_copies(copies: Sequence[Tiled], complaint: str) -> Tiled:
    """The first. Reading any of it makes sure, once, that the others are the same."""
    first, *others = copies
    if not others:
        return first

    @cache
    def check() -> None:
        if not all(same(first, other) for other in others):
            raise RunError(complaint)

    def checked(tile: Tile) -> Tensor:
        check()
        return tile.load()

    return Tiled(first.shape, first.dtype, tuple(tile._replace(load=partial(checked, tile)) for tile in first.tiles))


def same(a: Tiled, b: Tiled) -> bool:
    """Bit for bit, so NaN equals NaN and 0 does not equal -0."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(bits(a.load()), bits(b.load()))


def bits(tensor: Tensor) -> Tensor:
    """Flat, with an integer for each element."""
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    flat = tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    return flat.view(kinds.get(tensor.itemsize, torch.int64))


def tensors_in(tree: Any) -> Iterator[Tiled]:
    """Those in nested dictionaries and lists."""
    if isinstance(tree, Tiled):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(each)


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _narrowed(load: Callable[[], Tensor], axis: int, start: int, length: int) -> Callable[[], Tensor]:
    return lambda: load().narrow(axis, start, length)


def _selected(load: Callable[[], Tensor], row: int) -> Callable[[], Tensor]:
    return lambda: load()[row]
