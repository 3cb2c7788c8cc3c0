"""What the quantizer, the inspector and the predictor share: loading a model, its tokens and its chat template."""
