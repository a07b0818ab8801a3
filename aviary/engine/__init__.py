"""The continuous-batching engine. It knows neither Ray nor HTTP."""
