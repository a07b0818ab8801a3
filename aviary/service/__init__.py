"""A service's policy: its models, its accounts, and how it is managed. It knows neither Ray nor HTTP."""
