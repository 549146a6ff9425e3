"""The layout of a job and of its workspace, which depends only on shapes and kernels."""

import math
from array import array
from functools import lru_cache
from itertools import chain

from jaxfit.backends.native.driver import RUN, Block, Driver, Job, Source
from jaxfit.backends.native.machine import WIDTH, kept
from jaxfit.backends.native.maps import Map, Mapper
from jaxfit.backends.native.rows import MOST_CONTROLS, Pass
from jaxfit.backends.native.triangles import compile_triangles

_ROWS_PER_CALL = 1 << 21  # before Python gets its chance to see a Ctrl-C


class JobLayout:
    """It holds on to all the code that the job points to, and refuses any shape that is wrong.

    `shapes` are those of a `Call`'s arrays, in order, with None for one that is absent.
    """

    def __init__(
        self,
        passes: tuple[Pass, ...],
        mappers: tuple[Mapper, ...],
        shapes: tuple[tuple[int, ...] | None, ...],
        stable: bool,
        dealt: bool,
        supplied: bool,
        log_length: int,
    ) -> None:
        p, layout = passes[0].p, passes[0].layout
        self.driver = driver = kept(("driver", p, layout), Driver, p, layout)
        self._triangles, routines = kept(("triangles", p, stable), compile_triangles, p, stable)
        self._shapes, self._next, self._dealt = shapes, 0, dealt
        self._sources: list[Source] = []
        self.lanes, self.size, self._work = self._peek(0)[0], driver.places.inputs, 0

        for size in (p, p, p, p + 2):
            self._add((size,))
        controls = [self._add_controls(each, p) for each in passes]
        resident = len(self._sources)
        blocks = [self._add_rows(*each) for each in zip(passes, controls, strict=True)]
        # The maps fill the last of the first block's predictors.
        rows, unmapped = blocks[0].rows, passes[0].k - sum(each.outputs for each in mappers)
        mapped, maps = self._sources[resident].place + rows * unmapped, []
        for mapper in mappers:
            maps.append(self._add_map(mapper, mapped, rows))
            mapped += rows * mapper.outputs

        fields = driver.root + driver.square if log_length else driver.steps.fields
        pitch = self.lanes | 8 if self.lanes > 1 else 1  # A power of two would thrash the cache.
        self.out_shape, self.rounds = (fields, pitch), 1 + _ROWS_PER_CALL // self._work
        job = Job(
            blocks=len(blocks),
            maps=len(maps),
            loaded=resident if dealt else len(self._sources),
            dealt=dealt,
            supplied=supplied * (p + 1),
            out=len(shapes),
            fields=fields,
            pitch=pitch,
            log=len(shapes) + 1,
            log_length=log_length,
        )
        self.job = array("q", chain(job, routines, *blocks, *maps, *self._sources)).tobytes()

    def _peek(self, ahead: int) -> tuple[int, ...]:
        return self._shapes[self._next + ahead] or (0,)

    def _add(self, shape: tuple[int, ...], room: int | None = None, is_given: bool = True) -> int:
        """Make the next array a source, with this shape for each lane. Returns its place."""
        given, place, size = self._peek(0), self.size, math.prod(shape)
        if is_given:
            if given[1:] != shape or given[0] not in (1, self.lanes):
                raise ValueError(f"Expected {self.lanes} lanes of {shape}, but got {given}.")
            self._sources.append(Source(self._next, size * (given[0] > 1), size, place))
            self.size += size if room is None else room
        self._next += 1
        return place

    def _add_controls(self, visit: Pass, p: int) -> int:
        if visit.p != p:
            raise ValueError(f"Expected a curve of {p} parameters, but got {visit.p}.")
        place = self.size
        for shape in visit.controls:
            self._add(shape, is_given=0 not in shape)
        self.size = place + MOST_CONTROLS
        return place

    def _add_rows(self, visit: Pass, controls: int) -> Block:
        rows, first = self._peek(1)[-1], len(self._sources)
        for shape in visit.arrays:
            self._add(
                (*shape, rows), math.prod(shape) * (RUN if self._dealt else rows), 0 not in shape
            )
        table = self.size
        self.size += sum(map(math.prod, visit.arrays)) // WIDTH + 1
        self._work += WIDTH * (rows + RUN)
        return Block(visit.address, rows, controls, table, first, len(self._sources))

    def _add_map(self, mapper: Mapper, mapped: int, rows: int) -> Map:
        count, width = self._peek(0)[-1], self._peek(2)[-1]
        nodes, first = self._add((mapper.k, count)), self._next
        if (self._peek(0), self._peek(1)) != ((rows,), (rows, width)) or not 0 < width <= count:
            raise ValueError(f"A band of {self._peek(1)} can't map {count} nodes to {rows} rows.")
        self._next, scratch = first + 2, self.size
        self.size += count * mapper.outputs
        self._work += WIDTH * count + rows * width
        return Map(mapper.address, nodes, count, scratch, first, first + 1, width, mapped, rows)


planned = lru_cache(32)(JobLayout)
