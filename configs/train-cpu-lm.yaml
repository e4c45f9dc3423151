# A small teacher on bytes. Add --text FILE, of a few megabytes.
version: 1
method: lm
width: 192
layers: 5
length: 128
batch_size: 8
learning_rate: 0.002
minutes: 15
held_back: 128
evaluations: 2
