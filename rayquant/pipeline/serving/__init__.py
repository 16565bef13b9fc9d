"""`verify --vllm` and `--sglang`: serving an output in a real engine, and comparing its log-probabilities."""
