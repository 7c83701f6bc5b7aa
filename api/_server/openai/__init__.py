"""OpenAI's routes, for the models that `lahar serve` is given as a repository or a folder."""
