"""The predictor's routes: KServe's V1 protocol and OpenAI's API, over one bounded queue."""
