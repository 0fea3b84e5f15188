"""Test utilities: a scripted LM, and a pytest fixture that records and replays calls."""
