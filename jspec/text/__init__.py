"""Between text and token ids: prompts on the way in, streams and stop strings on the way out."""
