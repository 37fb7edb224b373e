"""A small typed loop-and-vector language (`lang`), mathematics written in it, and its printers."""
