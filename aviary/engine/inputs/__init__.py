"""From a request to jobs: templates, tokens, tools and checks."""
