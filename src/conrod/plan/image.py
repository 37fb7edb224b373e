"""Linked machine code as plain data, which is loaded without LLVM."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from conrod import system
from conrod.errors import ConrodError

_SLOT = struct.Struct("<Q")


@dataclass(frozen=True)
class Image:
    """Code and constants that run at any page boundary, once the slots hold their addresses."""

    code: bytes = field(repr=False)
    symbols: Mapping[str, int]  # The offset of each exported name.
    imports: Mapping[str, int]  # The offset of the slot for each C function, or for one of `symbols`.

    def load(self) -> "LoadedImage":
        pages = system.allocate_pages(len(self.code))
        pages.view[:] = self.code
        for name, slot in self.imports.items():
            address = pages.address + self.symbols[name] if name in self.symbols else system.c_function_address(name)
            _SLOT.pack_into(pages.view, slot, address)
        system.make_executable(pages)
        return LoadedImage(pages, self.symbols)


class LoadedImage:
    """An image in executable memory. Its addresses are valid until it is closed or collected."""

    def __init__(self, pages: system.Pages, symbols: Mapping[str, int]) -> None:
        self._pages = pages
        self._symbols = symbols

    def address_of(self, name: str) -> int:
        if not self._pages.address:
            raise ConrodError("the compiled code has been closed")
        if name not in self._symbols:
            raise ConrodError(f"the compiled code has no function named {name!r}")
        return self._pages.address + self._symbols[name]

    def close(self) -> None:
        self._pages.close()
