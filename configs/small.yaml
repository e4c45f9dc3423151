# A first try with a download of 270 MB.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter: ngram
