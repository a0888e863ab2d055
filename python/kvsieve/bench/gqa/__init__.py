"""The part of the benchmark for models with grouped-query attention: MiniMax-M3 and Qwen."""
