# What generate and bench run when given neither --model nor --config. It needs 5 GB of memory, and suits a CPU.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
drafter: ngram+HuggingFaceTB/SmolLM2-135M-Instruct
