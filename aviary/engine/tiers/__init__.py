"""Where KV blocks are kept once the cache has no room for them."""
