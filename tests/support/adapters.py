"""LoRA adapters, as peft trains and saves them."""

import peft
import torch
import transformers


def save_adapter(folder, base, *, auto=transformers.AutoModelForCausalLM, added_tokens=0, **options):
    """Returns the peft model. Everything that would be trained has been changed."""
    torch.manual_seed(1)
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
