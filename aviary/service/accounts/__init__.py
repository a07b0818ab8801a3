"""Who may use the service, and how much: keys, teams, rate limits, budgets and usage."""
