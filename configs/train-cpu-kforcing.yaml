# The student of a train-cpu-lm teacher. Add --model TEACHER and the same --text.
version: 1
method: kforcing
length: 128
batch_size: 4
anchors: 80
learning_rate: 0.001
minutes: 21
held_back: 128
evaluations: 1
