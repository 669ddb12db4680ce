"""One table of the benchmark in each module, as `SUITE`, or several as `SUITES`."""
