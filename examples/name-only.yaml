# All that a submission needs. The template, the sampling and the limits are the model's own.
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
