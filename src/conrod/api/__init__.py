"""`compile` and `Model`. The compiler is imported only when the cache cannot serve."""
