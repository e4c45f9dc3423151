# The recipe of arXiv 2602.06036 for Qwen3-4B, with thinking switched off. The batch is our choice.
version: 1
model: Qwen/Qwen3-4B
method: dflash
chat_template_kwargs: {enable_thinking: false}
max_new_tokens: 2048
held_back: 128
layers: 5
draft_tokens: 15
anchors: 512
loss_decay: 7
length: 3072
epochs: 6
accumulate: 16
learning_rate: 6.0e-4
