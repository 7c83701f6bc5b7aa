"""Who holds which memory: the store, leases, the allocator, the budget, weights and device tensors."""
