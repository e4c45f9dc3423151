"""Between `LLM` and the engine: options, loading, and the way from prompts to sequences and back to text."""
