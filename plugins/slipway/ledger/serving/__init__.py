"""Services and endpoints: what is asked for, and what was seen."""
