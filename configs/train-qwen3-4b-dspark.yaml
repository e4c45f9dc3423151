# The recipe of arXiv 2607.05147 for Qwen3-4B, with thinking switched off.
version: 1
model: Qwen/Qwen3-4B
method: dspark
chat_template_kwargs: {enable_thinking: false}
max_new_tokens: 2048
held_back: 128
layers: 5
draft_tokens: 7
rank: 256
anchors: 512
loss_decay: 4
length: 4096
epochs: 10
batch_size: 8
accumulate: 64
learning_rate: 6.0e-4
