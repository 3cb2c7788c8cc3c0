# slipway apply examples/fleet.yaml
# Each model is known by its model_name. Edit one and apply again: only what has changed gets a new version.
model_name: assistant
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
endpoint: assistant
placement: shared
max_input_tokens: 512
---
model_name: brief-assistant
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
endpoint: brief-assistant
placement: shared
max_input_tokens: 512
max_output_tokens: 32
