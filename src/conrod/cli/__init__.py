"""The command line: arguments and presentation only.

A command is a function in a file of its own, and one line in `app`. It imports what does its work when it is called,
so that no command pays for another.
"""

from conrod.cli.process import main

__all__ = ["main"]
