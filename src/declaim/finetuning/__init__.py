"""Train the weights of an embedded model on a program's task. Only `trainer` imports the modules that need torch."""
