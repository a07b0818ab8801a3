"""Wire protocols. They are handed their models, and know no Ray."""
