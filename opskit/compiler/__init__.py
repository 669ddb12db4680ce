"""From an expression graph to the source of a gufunc, and the cache of what it compiles to."""
