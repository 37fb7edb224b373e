"""The instructions by which threads work together, from the PTX manual and in its terms, not the kernels' own."""

import itertools
import re

import ml_dtypes
import numpy as np

LANE = np.arange(32)[:, None]
GROUP, IN_GROUP = LANE >> 2, LANE % 4  # The manual's groupID and threadID_in_group.
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32}


def _a_fragment(depth, kind):
    """The row and column of each lane's elements a0, a1..."""
    if kind == "tf32":
        i = np.arange(4)
        return GROUP + 8 * np.isin(i, (1, 3)), IN_GROUP + 4 * np.isin(i, (2, 3))
    i = np.arange(depth // 2)
    return GROUP + 8 * np.isin(i, (2, 3, 6, 7)), IN_GROUP * 2 + (i & 1) + 8 * (i >= 4)


def _b_fragment(depth, kind):
    if kind == "tf32":
        return IN_GROUP + 4 * np.arange(2), GROUP
    i = np.arange(depth // 4)
    return IN_GROUP * 2 + (i & 1) + 8 * (i >= 2), GROUP


def _c_fragment(columns):
    i = np.arange(columns // 2)
    return GROUP + 8 * (i % 4 >= 2), IN_GROUP * 2 + (i & 1) + 8 * (i // 4)


class Instructions:
    def __init__(self, machine):
        self._machine = machine
        self._batches, self._cycles = [[]], itertools.count()
        self._products, self._committed_products = [], []
        self._has_arrived = self._all_have_started = self._is_fenced = self._are_sums_fenced = False
        self._methods = {
            r"bar\.sync": self._barrier,
            r"mov\.u32": self._clock,
            r"atom\.shared\.add\.u32": self._add_atomically,
            r"shfl\.sync\.bfly\.b32": self._shuffle,
            r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": self._ldmatrix,
            r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.f32\.(\w+)\.\2\.f32": self._mma,
            r"wgmma\.fence\.sync\.aligned": self._fence_sums,
            r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(\w+)\.\2": self._wgmma,
            r"wgmma\.commit_group\.sync\.aligned": self._commit_wgmma,
            r"wgmma\.wait_group\.sync\.aligned": self._wait_for_wgmma,
            r"fence\.proxy\.async\.shared::cta": self._fence,
            r"cp\.async\.c([ag])\.shared\.global": self._copy,
            r"cp\.async\.commit_group": lambda: self._batches.append([]),
            r"cp\.async\.wait_group": self._wait_for_copies,
            r"cp\.async\.bulk\.prefetch\.L2\.global": self._prefetch,
            r"barrier\.cluster\.arrive\.(relaxed|release)\.aligned": self._arrive,
            r"barrier\.cluster\.wait\.acquire\.aligned": self._wait_for_cluster,
            r"mapa\.shared::cluster\.u32": self._map_address,
            r"st\.shared::cluster(?:\.v2)?\.f32": self._store_in_cluster,
            r"griddepcontrol\.(wait|launch_dependents)": self._order_kernels,
        }

    def execute(self, opcode, operands):
        """A method gets what its pattern captures, and then the operands in the manual's order."""
        for pattern, method in self._methods.items():
            if found := re.fullmatch(pattern, opcode):
                return method(*found.groups(), *operands)
        raise AssertionError(f"{opcode} is not emulated")

    def check_all_has_ended(self):
        assert not any(self._batches) and not self._products and not self._committed_products and not self._has_arrived

    def _each(self, operand):
        """Its value in every thread."""
        return self._machine.read_for_all(operand)[:, 0]

    def _barrier(self, number):
        assert number == 0
        self._machine.require_together(self._machine.shape.threads)
        self._machine.local.synchronise()

    def _clock(self, to, _):
        self._machine.write(to, np.array([next(self._cycles)], np.uint32))

    def _order_kernels(self, what):
        self._machine.require_together(self._machine.shape.threads)
        self._machine.is_early &= what != "wait"

    def _add_atomically(self, to, place, amount):
        """The manual promises no order. Here whole warps take turns, in a random one."""
        machine, addresses = self._machine, self._each(place)
        before = np.zeros((len(addresses), 1), np.uint32)
        turns = np.random.default_rng(0).permutation(len(addresses))[machine.everyone // 32]
        places = machine.local.places(machine.group, addresses, 4)
        assert machine.local.is_defined[places].all(), "local memory is read before it is written"
        for thread in np.argsort(turns, kind="stable"):
            if machine.active[thread]:
                before[thread] = machine.local.bytes[places[thread]].view(np.uint32)
                machine.local.bytes[places[thread]] = (before[thread] + amount).view(np.uint8)
        machine.write([to], before)

    def _shuffle(self, to, value, distance, clamp, members):
        assert (clamp, members) == (31, -1)
        self._machine.require_together(32)
        self._machine.write(to, self._each(value)[self._machine.everyone ^ distance])

    def _ldmatrix(self, transposed, to, place):
        machine, addresses = self._machine, self._each(place)
        assert machine.active.all() and not (addresses % 16).any()
        rows = machine.local.read(machine.local.places(machine.group, addresses, 16), machine.everyone)
        matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3)
        pairs = matrices[:, :, GROUP, IN_GROUP * 2 + np.arange(2)]  # (warp, matrix, lane, element)
        machine.write(to, np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(-1, 8).view(np.uint32))

    def _mma(self, depth, kind, to, *operands):
        assert self._machine.active.all()
        a, b, c = map(self._machine.read_for_all, operands)

        def matrix(words, shape, places):
            words = words & 0xFFFFE000 if kind == "tf32" else words
            elements = np.ascontiguousarray(words).view(TYPES[kind]).reshape(len(words) // 32, 32, -1)
            result = np.full((len(elements), *shape), np.nan)
            result[:, places[0], places[1]] = elements.astype(np.float64)
            return result

        k = int(depth)
        product = matrix(a, (16, k), _a_fragment(k, kind)) @ matrix(b, (k, 8), _b_fragment(k, kind))
        rows, columns = _c_fragment(8)
        self._machine.write(to, (c.view(np.float32) + product[:, rows, columns].reshape(-1, 4)).astype(np.float32))

    def _fence(self):
        self._is_fenced = True

    def _fence_sums(self):
        self._are_sums_fenced = True

    def _wgmma(self, columns, kind, sums, a, b, *flags):
        """It reads its operands only when it is waited for, so that a write meanwhile is seen as a race."""
        assert self._machine.active.all() and self._is_fenced and self._are_sums_fenced
        assert flags == (1, 1, 1, 0, 0)  # It adds to the sums, and neither negates nor transposes.
        self._products.append((int(columns), kind, sums, *map(self._machine.read_for_all, (a, b))))

    def _commit_wgmma(self):
        self._committed_products += self._products
        self._products = []

    def _wait_for_wgmma(self, unfinished):
        assert unfinished == 0
        for count, kind, sums, a, b in self._committed_products:
            product = self._described(a, 64, kind) @ self._described(b, count, kind).swapaxes(1, 2)
            rows, columns = _c_fragment(count)
            before = self._machine.read_for_all(sums).view(np.float32)
            after = before + product.reshape(-1, 16, count)[:, rows, columns].reshape(before.shape)
            self._machine.write(sums, after.astype(np.float32))
        self._committed_products, self._is_fenced, self._are_sums_fenced = [], False, False

    def _described(self, descriptors, rows, kind):
        """A K-major matrix under the 128-byte swizzle, for each warp group."""
        machine = self._machine
        assert (descriptors.reshape(-1, 128) == descriptors[::128]).all()
        descriptor = descriptors[::128, :, None].astype(np.int64)
        assert (descriptor >> 62 & 3 == 1).all() and not (descriptor >> 49 & 7).any()
        start, stride = (descriptor & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
        assert (start % 1024 < 128).all()
        row = np.arange(rows)[:, None]
        plain = start + row // 8 * stride + row % 8 * 128 + np.arange(32)
        swizzled = plain ^ (plain >> 7 & 7) << 4
        assert (swizzled < machine.local.nbytes).all()
        places = machine.group[::128, None, None] * machine.local.nbytes + swizzled
        return machine.local.read(places, -3 - machine.everyone[::128]).view(TYPES[kind]).astype(np.float64)

    def _copy(self, cache, to, source, nbytes, wanted=None):
        machine = self._machine
        assert nbytes in ((4, 8, 16) if cache == "a" else (16,))
        to, source, wanted = (self._each(x)[machine.active] for x in (to, source, nbytes if wanted is None else wanted))
        threads, reads = machine.everyone[machine.active], wanted == nbytes
        assert (reads | (wanted == 0)).all()
        assert not (to % nbytes).any() and not (source[reads] % nbytes).any(), "a copy is misaligned"
        data = np.zeros((len(to), nbytes), np.uint8)
        data[reads] = machine.memory.read(source[reads], nbytes, is_early=machine.is_early)
        places = machine.local.places(machine.group[machine.active], to, nbytes)
        machine.local.write(places, threads, data)
        machine.local.is_awaited[places] = True
        self._batches[-1].append((places, threads))

    def _wait_for_copies(self, unfinished):
        local = self._machine.local
        while len(self._batches) > unfinished + 1:
            for places, threads in self._batches.pop(0):
                local.is_awaited[places], local.writer[places] = False, threads[:, None]

    def _prefetch(self, start, nbytes):
        machine = self._machine
        start, nbytes = self._each(start)[machine.active], self._each(nbytes)[machine.active].astype(np.int64)
        assert not (start % 16).any() and not (nbytes % 16).any() and (nbytes > 0).all()
        machine.memory.places(np.concatenate([start, start + nbytes - 1]), 1)

    def _arrive(self, order):
        assert self._machine.active.all() and not self._has_arrived
        self._has_arrived = order

    def _wait_for_cluster(self):
        assert self._machine.active.all() and self._has_arrived
        if self._has_arrived == "release":
            self._machine.local.synchronise(across_groups=True)
        self._has_arrived, self._all_have_started = False, True

    def _map_address(self, to, address, rank):
        self._machine.write(to, self._each(rank) << 24 | self._each(address))

    def _store_in_cluster(self, place, value):
        machine, size = self._machine, self._machine.shape.cluster
        rank, address = np.divmod(self._each(place), 1 << 24)
        data = machine.read_for_all(value).view(np.uint8)
        assert self._all_have_started and (rank < size).all() and not (address % data.shape[1]).any()
        places = machine.local.places(machine.group // size * size + rank, address, data.shape[1])
        # A group's own barriers do not order it with the others, so the place must not have been used at all.
        assert not machine.local.is_defined[places].any(), "a write races with another group"
        machine.local.write(places, machine.everyone, data)
        machine.local.is_remote[places] = True
