# The recipe of arXiv 2503.01840 for Qwen3-4B, with thinking switched off. The batch and the epochs are our choice.
version: 1
model: Qwen/Qwen3-4B
method: eagle3
chat_template_kwargs: {enable_thinking: false}
max_new_tokens: 2048
held_back: 128
draft_tokens: 7
draft_vocab: 32000
length: 2048
epochs: 20
accumulate: 16
learning_rate: 5.0e-5
clip: 0.5
