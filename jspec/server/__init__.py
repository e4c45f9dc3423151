"""The HTTP server: access, limits, routes and metrics, over `LLM` and `jspec.protocol`."""
