"""How a model marks up its reasoning and its tool calls. It drives the parser and the grammar."""
