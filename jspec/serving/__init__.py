"""The host's side: requests, their options and results, the engine, its pages and its measured costs."""
