"""The coordinator's process: models, rollovers and room."""
