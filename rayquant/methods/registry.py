from functools import partial

from rayquant.methods import awq, gptq, refined
from rayquant.methods.problem import Method

METHODS = {
    "rtn": Method("nothing"),
    "awq": Method("source", awq.solve, awq.channel_scales),
    "gptq": Method("quantized", gptq.solve),
    "refined": Method("both", refined.solve, refined.channel_scales, refined.refit),
    "tuned": Method(
        "both", partial(refined.solve, grids=16, sweeps=2), refined.channel_scales, refined.refit, trains=True
    ),
}
