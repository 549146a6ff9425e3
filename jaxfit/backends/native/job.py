"""A job: the integers that tell the native loop where everything is, and its workspace's layout.

Both depend only on shapes and kernels. A place is counted in vectors from the workspace's start,
and an array is named by its number among those of the call.
"""

import math
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, TypeVar

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, Operand, Value
from jaxfit.backends.native.machine import WIDTH
from jaxfit.backends.native.maps import Map, Mapper
from jaxfit.backends.native.rows import Pass
from jaxfit.backends.native.triangles import Routines

RUN = 32  # vectors of rows at a time, so that their Jacobian stays in the nearest cache
VECTOR = 8 * WIDTH  # bytes
_ROWS_PER_CALL = 1 << 21  # before Python gets its chance to see a Ctrl-C
_DEAR_ROUND = 80  # rows; with more, an idle lane wastes more than an early refill does
Entry = TypeVar("Entry", "Header", "BlockEntry", "ArrayEntry", Map, Routines)


class Header(NamedTuple):
    """It is followed by `Routines`, each `BlockEntry`, each `Map` and each `ArrayEntry`."""

    blocks: Operand
    maps: Operand
    loaded: Operand  # how many of the arrays are copied into a curve's lane
    dealt: Operand
    busy: Operand  # idle lanes are refilled once no more than this many are at work
    supplied: Operand  # rows of [J r] that Python leaves in the workspace before each round
    out: Operand  # an array of (fields, pitch)
    fields: Operand
    pitch: Operand
    log: Operand  # an array of (curves, log_length, entries)
    log_length: Operand  # if it isn't zero, R is wanted too


class BlockEntry(NamedTuple):
    visit: Operand  # the address of its pass
    rows: Operand
    controls: Operand  # the place of its pass's controls, which room for a copy follows
    n_controls: Operand
    table: Operand  # the place for the addresses of its arrays of rows
    first_array: Operand
    last_array: Operand
    whiten: Operand  # the number of its covariance's W, if it has one


class ArrayEntry(NamedTuple):
    """A C-contiguous array of floats, with a part for each curve."""

    number: Operand
    stride: Operand  # zero if they all share one part
    size: Operand
    place: Operand


class Job:
    """A job as the native loop reads it. Each method writes the code that does so."""

    def __init__(self, words: ir.Array, identities: ir.Array, workspace: Value) -> None:
        words, self.identities = words.viewed(INDEX), identities.viewed(INDEX)
        self.header = _read(Header, words)
        self.routines = _read(Routines, words.at(len(Header._fields)))
        self._blocks = words.at(len(Header._fields) + len(Routines._fields))
        self._maps = self._blocks.at(self.header.blocks * len(BlockEntry._fields))
        self._arrays = self._maps.at(self.header.maps * len(Map._fields))
        self.unfinished = ir.numpy_data(workspace)  # a float before the first whole vector
        self.memory = ir.at_address((self.unfinished.address() + VECTOR) & -VECTOR)

    def floats(self, number: Value) -> ir.Array:
        return ir.numpy_data(self.identities[number])

    def blocks(self) -> Iterator[BlockEntry]:
        return (_read(BlockEntry, self._blocks, i) for i in ir.loop(self.header.blocks))

    def maps(self) -> Iterator[Map]:
        return (_read(Map, self._maps, i) for i in ir.loop(self.header.maps))

    def arrays(self, first: Operand, last: Value) -> Iterator[ArrayEntry]:
        return (_read(ArrayEntry, self._arrays, i) for i in ir.loop(first, last))


def _read(kind: type[Entry], words: ir.Array, i: Operand = 0) -> Entry:
    size = len(kind._fields)
    return kind(*(words.at(i * size)[j] for j in range(size)))


class JobLayout:
    """It lays out a call's arrays in order, from the place `start`, and refuses a wrong shape."""

    def __init__(
        self,
        passes: tuple[Pass, ...],
        mappers: tuple[Mapper, ...],
        shapes: tuple[tuple[int, ...], ...],
        start: int,
        dealt: bool,
    ) -> None:
        self._shapes, self._next, self._dealt = shapes, 0, dealt
        self._arrays: list[ArrayEntry] = []
        self.lanes, self.size, self._work, p = shapes[0][0], start, 0, passes[0].p

        for size in (p, p, p, p + 2):
            self._add((size,))
        controls = [self._add_controls(each, p) for each in passes]
        self._resident = len(self._arrays)
        self._blocks = [self._add_rows(*each) for each in zip(passes, controls, strict=True)]
        # The maps fill the last of the first block's predictors.
        rows, unmapped = self._blocks[0].rows, passes[0].k - sum(each.outputs for each in mappers)
        mapped, self._maps = self._arrays[self._resident].place + rows * unmapped, []
        for mapper in mappers:
            self._maps.append(self._add_map(mapper, mapped, rows))
            mapped += rows * mapper.outputs
        self.rounds = 1 + _ROWS_PER_CALL // self._work
        self.pitch = self.lanes | 8 if self.lanes > 1 else 1  # A power of two thrashes the cache.

    def encode(self, routines: Routines, supplied: int, fields: int, log_length: int) -> bytes:
        """The job. The arrays for the outcome and the log follow the others."""
        header = Header(
            blocks=len(self._blocks),
            maps=len(self._maps),
            loaded=self._resident if self._dealt else len(self._arrays),
            dealt=self._dealt,
            busy=WIDTH * 3 // 4 if self._blocks[0].rows > _DEAR_ROUND else WIDTH // 2,
            supplied=supplied,
            out=len(self._shapes),
            fields=fields,
            pitch=self.pitch,
            log=len(self._shapes) + 1,
            log_length=log_length,
        )
        words = chain(header, routines, *self._blocks, *self._maps, *self._arrays)
        return array("q", words).tobytes()

    def _peek(self, ahead: int) -> tuple[int, ...]:
        return self._shapes[self._next + ahead]

    def _add(self, shape: tuple[int, ...], room: int | None = None) -> int:
        """Enter the next array, which has this shape for each lane. Returns its place."""
        given, place, size = self._peek(0), self.size, math.prod(shape)
        if given[1:] != shape or given[0] not in (1, self.lanes):
            raise ValueError(f"Expected {self.lanes} lanes of {shape}, but got {given}.")
        self._arrays.append(ArrayEntry(self._next, size * (given[0] > 1), size, place))
        self.size += size if room is None else room
        self._next += 1
        return place

    def _add_controls(self, visit: Pass, p: int) -> int:
        if visit.p != p:
            raise ValueError(f"Expected a curve of {p} parameters, but got {visit.p}.")
        places = [self._add(shape) for shape in visit.controls]
        self.size += visit.n_controls
        return places[0]

    def _add_rows(self, visit: Pass, controls: int) -> BlockEntry:
        rows, first = self._peek(1)[-1], len(self._arrays)
        for shape in visit.arrays:
            self._add((*shape, rows), math.prod(shape) * (RUN if self._dealt else rows))
        table, last = self.size, len(self._arrays)
        self.size += sum(map(math.prod, visit.arrays)) // WIDTH + 1
        self._work += WIDTH * (rows + RUN)
        whiten = 0
        if visit.whitens:
            if self._peek(0) != (1, rows, rows):
                raise ValueError(f"A matrix of {self._peek(0)} can't whiten {rows} rows.")
            whiten, self._next = self._next, self._next + 1
            self._work += WIDTH * rows * rows // 8
        where = controls, visit.n_controls, table, first, last
        return BlockEntry(visit.address, rows, *where, whiten)

    def _add_map(self, mapper: Mapper, mapped: int, rows: int) -> Map:
        count, width = self._peek(0)[-1], self._peek(2)[-1]
        nodes, first = self._add((mapper.k, count)), self._next
        if (self._peek(0), self._peek(1)) != ((rows,), (rows, width)) or not 0 < width <= count:
            raise ValueError(f"A band of {self._peek(1)} can't map {count} nodes to {rows} rows.")
        self._next, scratch = first + 2, self.size
        self.size += count * mapper.outputs
        self._work += WIDTH * count + rows * width
        return Map(mapper.address, nodes, count, scratch, first, first + 1, width, mapped, rows)
