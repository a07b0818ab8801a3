"""How answers go out, in every protocol: JSON, server-sent events, and their ids."""
