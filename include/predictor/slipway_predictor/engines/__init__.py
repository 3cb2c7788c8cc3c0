"""What generates candidates: vLLM, or torch in this process."""
