"""`LM`, the request pipeline behind `LM.send`, and the providers."""
