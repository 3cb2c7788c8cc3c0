"""Tasks that are one function each, run by `StepOperator`."""
