# `make generated` writes this file from pyproject.toml.
apiVersion: v2
name: aviary
description: An OpenAI-compatible platform that serves many language models from one endpoint.
version: 0.2.0
appVersion: "0.2.0"
