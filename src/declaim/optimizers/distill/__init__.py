"""Distillation: a program labels some rows, and a classifier with certified agreement answers the rest."""
