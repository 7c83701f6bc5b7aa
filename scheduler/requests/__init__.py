"""Requests, the queue that joins them into batches, and streams of them."""
