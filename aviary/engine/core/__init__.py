"""The scheduler, the KV cache manager and the step. Nothing here sees a device tensor."""
