"""The owner's own tests: their files, their graders, and the rule that judges their scores."""
