"""The Vulkan backend: devices, memory, pipelines, recorded command buffers and queue workers."""
