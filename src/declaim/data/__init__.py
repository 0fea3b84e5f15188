"""Convert files and in-memory rows to examples, with the names and types of a program's fields."""
