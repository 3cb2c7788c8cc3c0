# No service answers in a millisecond, so this fails the gate with too_slow and is torn down.
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
max_latency_s: 0.001
generation_params:
  max_input_tokens: 128
  max_output_tokens: 16
  best_of: 2
