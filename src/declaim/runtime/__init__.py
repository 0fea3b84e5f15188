"""The execution context of a call: settings, the call tree, budgets, threads and the sync bridge."""
