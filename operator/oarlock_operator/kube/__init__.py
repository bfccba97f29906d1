"""The line to the API server: requests, the cache of what it holds, and the Lease."""
