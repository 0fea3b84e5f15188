"""`RLM`: an agent that explores its inputs with Python instead of reading them in a prompt."""
