"""When and where: order, the tensor store, plans, runs and batches."""
