"""Remakes transformers' greedy answers from a real model: `python -m tests.parity.make_text`."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("greedy_text.json")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Hi", "Why is the sky blue?", "Write a Python function that reverses a string, and explain how it works."]


def main():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ].tolist()
        answers.append({"tokens": tokens, "text": tokenizer.decode(tokens, skip_special_tokens=True)})
    FILE.write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
