"""Everything that knows Ray: the router, model replicas, worker groups and the local cluster."""
