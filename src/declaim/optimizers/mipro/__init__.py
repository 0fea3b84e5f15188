"""MIPROv2 and the components that only it uses."""
