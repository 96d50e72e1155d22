"""Each op's own tests, and the suites that every op goes through."""
