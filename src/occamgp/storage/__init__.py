"""Model files: safetensors with a JSON header, and no pickle."""
