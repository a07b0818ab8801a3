"""Remote models: requests that another server answers. Each router calls that server itself."""
