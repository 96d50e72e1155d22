"""The examples, benchmarks, docs and tools, and the tests' own machinery."""
