"""Streaming a model's text through transformers' own `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from rayquant.errors import RayquantError
from rayquant.models.hf.config import context_length


def use_generation_config(model: Any, settings: dict[str, Any]) -> None:
    model.generation_config = transformers.GenerationConfig.from_dict(settings)


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    write: Callable[[str], object],
    *,
    max_tokens: int,
    temperature: float,
    seed: int,
    chat: bool | None,
) -> None:
    """`write` gets the text as it comes, without the prompt."""
    if chat and not tokenizer.chat_template:
        raise RayquantError("The model has no chat template.")
    if tokenizer.chat_template and chat is not False:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(prompt).input_ids
    context = context_length(model.config)
    if not ids or (context and len(ids) >= context):
        raise RayquantError(
            f"The prompt has {len(ids):,} tokens, and should have at least one, and fewer than {context}."
        )

    class Streamer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            write(text)

    inputs = torch.tensor([ids], device=model.device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(max_tokens, context - len(ids)) if context else max_tokens,
            streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **sampling,
        )
