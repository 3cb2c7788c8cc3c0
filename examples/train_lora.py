"""Trains a small LoRA on a CPU, from a spreadsheet of questions and answers. It stands in for your own trainer.

python examples/train_lora.py examples/pirate.csv ./capitals-lora
"""

import csv
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12


def train(cases: str, folder: str, base: str = BASE) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), LoraConfig(r=8))
    with Path(cases).open(encoding="utf-8-sig") as file:
        chats = [
            [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["expected"]}]
            for row in csv.DictReader(file)
        ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, chat in enumerate(chats):  # It learns only the answers.
        labels[row, : len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])] = -100
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(STEPS):
        (loss := model(**batch, labels=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1} of {STEPS}: loss {loss.item():.3f}")
    model.save_pretrained(folder)


if __name__ == "__main__":
    train(*sys.argv[1:])
