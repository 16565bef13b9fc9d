from rayquant.methods import awq, gptq
from rayquant.methods.problem import Method

METHODS = {
    "rtn": Method("nothing"),
    "awq": Method("source", awq.solve, awq.channel_scales),
    "gptq": Method("quantized", gptq.solve),
}
