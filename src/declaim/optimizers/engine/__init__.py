"""Components that all optimizers share: candidates, rollouts, racing and budget tracking."""
