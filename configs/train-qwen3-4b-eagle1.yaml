# The recipe of arXiv 2401.15077 for Qwen3-4B, with thinking switched off. The batch and the warm-up are our choice.
version: 1
model: Qwen/Qwen3-4B
method: eagle1
chat_template_kwargs: {enable_thinking: false}
max_new_tokens: 2048
held_back: 128
length: 2048
epochs: 20
accumulate: 16
learning_rate: 3.0e-5
warmup: 0.02
clip: 0.5
feature_noise: 0.1
