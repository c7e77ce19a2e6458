"""Benchmarks, run from the checkout's root as `python -m bench.NAME`. See docs/performance.md."""
