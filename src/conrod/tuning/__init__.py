"""Times the solvers' offers, and stores the winners.

This file imports nothing, since a start that the cache serves needs neither SQLite nor the compiler.
"""
