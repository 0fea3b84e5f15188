"""Classifiers: learned state that lets a predictor whose outputs are all labels answer without its model."""
