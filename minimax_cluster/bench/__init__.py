"""Serving benchmarks that run against any OpenAI-compatible server."""
