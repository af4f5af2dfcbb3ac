"""`lines=True`: times a few of a stage's calls line by line, with no thread and no signal."""
