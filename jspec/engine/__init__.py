"""The engine. `engine`, `admission` and `pages` decide without a device, and `runner` owns the programs and arrays."""
