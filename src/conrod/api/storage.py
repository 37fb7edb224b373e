"""What `compile` keeps in the disk cache, and under which keys."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from conrod.hardware import named_cpu
from conrod.ir import Array
from conrod.plan import file
from conrod.plan.file import Block, Document
from conrod.plan.image import Image
from conrod.plan.plan import Plan
from conrod.runtime import constants as layout
from conrod.store import Cache

# Smaller constants travel with their plan. They often differ between size classes, which could then share no file.
_LEAST_MAPPED_BYTES = 16 << 10


class Storage:
    """One model's view of the cache. A key is anything that JSON can hold."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._weights: dict[str, list[Array]] = {}  # Shared by the size classes, with or without a cache.

    def get(self, kind: str, key: Document) -> tuple[Document, list[memoryview]] | None:
        data = self.cache.get(kind, _key(key))
        return None if data is None else file.unpack(data)

    def put(self, kind: str, key: Document, document: Document, blocks: Sequence[Block] = ()) -> None:
        self.cache.put(kind, _key(key), file.pack(document, blocks))

    def runner(self) -> Image | None:
        stored = self.get("runner", named_cpu("generic").fingerprint())
        return stored and file.read_image(stored[0], *stored[1])

    def put_runner(self, image: Image) -> None:
        self.put("runner", named_cpu("generic").fingerprint(), file.describe_image(image), [image.code])

    def plan(self, key: Document) -> tuple[Plan, list[Array]] | None:
        """With its constants, ready to be read by kernels."""
        if not (stored := self.get("plan", key)):
            return None
        (description, name, lengths, places), (code, *blocks) = stored
        weights = self._find_weights(name, lengths)
        if weights is None:
            return None
        small = iter(layout.copy_into_place([np.frombuffer(block, np.uint8) for block in blocks]))
        return file.read_plan(description, code), [next(small) if at is None else weights[at] for at in places]

    def put_plan(self, key: Document, plan: Plan, constants: Sequence[Array]) -> list[Array]:
        """Returns the constants as `plan` would. They no longer refer to the model's own memory."""
        small = layout.copy_into_place([each for each in constants if each.nbytes < _LEAST_MAPPED_BYTES])
        large = layout.copy_into_place([each for each in constants if each.nbytes >= _LEAST_MAPPED_BYTES])

        # In the order of their digests, equal constants make an equal file whichever plan they come from.
        digests = [hashlib.sha256(each.data).digest() for each in large]
        distinct = dict(sorted(zip(digests, large, strict=True), key=lambda pair: pair[0]))
        name, lengths = hashlib.sha256(b"".join(distinct)).hexdigest(), [each.nbytes for each in distinct.values()]
        weights = self._find_weights(name, lengths)
        if weights is None:
            self.cache.put_pages("weights", name, layout.chunks(distinct.values()))
            weights = self._find_weights(name, lengths) or self._weights.setdefault(name, list(distinct.values()))

        positions = {digest: position for position, digest in enumerate(distinct)}
        next_large, next_small = iter(digests), iter(small)
        places = [None if each.nbytes < _LEAST_MAPPED_BYTES else positions[next(next_large)] for each in constants]
        blocks: list[Block] = [plan.image.code, *(each.data for each in small)]
        self.put("plan", key, [file.describe_plan(plan), name, lengths, places], blocks)
        return [next(next_small) if at is None else weights[at] for at in places]

    def _find_weights(self, name: str, lengths: Sequence[int]) -> list[Array] | None:
        if lengths and name not in self._weights and (pages := self.cache.map("weights", name)):
            self._weights[name] = layout.split(pages.view, lengths)
        return self._weights.get(name) if lengths else []


def _key(key: Document) -> bytes:
    return file.pack([_own_source_digest(), key])


@functools.cache
def _own_source_digest() -> str:
    """Changes with any of Conrod's code, so that no entry is ever stale."""
    from conrod import __version__

    root, digest = str(Path(__file__).parents[1]), hashlib.sha256(__version__.encode())
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".pyc")) and not name.startswith(".")):
            with open(os.path.join(folder, name), "rb", buffering=0) as source:
                digest.update(os.fsencode(f"{folder.removeprefix(root)}/{name}\0") + source.read() + b"\0")
    return digest.hexdigest()
