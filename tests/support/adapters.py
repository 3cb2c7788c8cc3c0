"""LoRA adapters, as peft trains and saves them."""

import peft
import torch
import transformers


def save_adapter(folder, base, *, auto=transformers.AutoModelForCausalLM, added_tokens=0, seed=1, **options):
    """Returns the peft model. Everything that would be trained has been changed."""
    torch.manual_seed(seed)
    model = auto.from_pretrained(base, dtype="auto")
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
        tokenizer = transformers.TokenizersBackend.from_pretrained(base)
        tokenizer.add_tokens([f"<|new_{number}|>" for number in range(added_tokens)], special_tokens=True)
        tokenizer.save_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


PROMPT = [0, 40, 41, 42, 43]


def greedy(model, count=8):
    """What peft's own model says after `PROMPT`, in 32 bits: each token, and its log-probability."""
    ids, logprobs, model = torch.tensor([PROMPT]), [], model.float()
    with torch.no_grad():
        for _ in range(count):
            best = model(input_ids=ids).logits[0, -1].log_softmax(0).max(0)
            ids, logprobs = torch.cat([ids, best.indices.view(1, 1)], 1), [*logprobs, best.values.item()]
    return ids[0, len(PROMPT) :].tolist(), logprobs
