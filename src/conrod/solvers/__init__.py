"""One file an algorithm: what it matches, its schedules, their cost, and its kernel."""
