"""Reads and writes models: ONNX, `.lahar` files and the Hugging Face hub."""
