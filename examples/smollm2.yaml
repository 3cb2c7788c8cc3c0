# A small chat model, with a sentiment classifier standing in for a reward model: it prefers cheerful replies.
submission_id: smollm2_v1
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
endpoint: chat # An address that stays when a later version is promoted.
generation_params:
  temperature: 0.7
  max_input_tokens: 256
  max_output_tokens: 48
  best_of: 4
reward_repo: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_formatter: pygmalion
