model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
submission_id: assistant_v1
endpoint: assistant
max_input_tokens: 512
