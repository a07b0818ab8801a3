"""`/admin/v1`: manages a service over HTTP, with a credential that can do nothing else."""
