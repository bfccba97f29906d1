"""An LLM inference engine whose tensor-parallel groups heal in seconds."""
