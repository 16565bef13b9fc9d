# rayquant quantize MODEL OUT --config example --calibration FILE
# docs/settings.md lists every key. Flags override this file.
method: gptq
bits: 4
group_size: 64
format: compressed-tensors

samples: 256
seq_len: 2048

# Round an expert plainly if it gets under this share of the calibration tokens.
min_expert_tokens: 0.1%
