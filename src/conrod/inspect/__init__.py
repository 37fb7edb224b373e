"""Tools that look at a model from outside: making inputs for it, and measuring it."""
