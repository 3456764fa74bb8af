"""Puts new weights into vLLM's model, inside vLLM's own worker process."""

import pickle
from typing import Any

from actors.engines.transfer import Tensors


class WeightLoader:
    """Mixed into vLLM's worker, so `self` is that worker."""

    def load_policy(self: Any, parcel: bytes) -> None:
        model, config = self.get_model(), self.model_config.hf_text_config
        tensors, sinks = pickle.loads(parcel).open(self.device, self.rank), dict[str, Any]()
        # The CPU build multiplies by repacked copies. It repacks experts only when it makes their kernel,
        # and a reload skips a tied head.
        on_cpu = dict(model.named_modules()) if self.device.type == "cpu" else {}
        for module in on_cpu.values():
            if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                module.quant_method.moe_kernel = None
        self.reload_weights(
            weights_iterator=_gpt_oss(tensors, sinks) if config.model_type == "gpt_oss" else tensors
        )
        if sinks:
            model.load_weights(sinks.items())
        for name, head in on_cpu.items():
            if name.endswith("lm_head") and config.tie_word_embeddings:
                head.quant_method.process_weights_after_loading(head)


def _gpt_oss(tensors: Tensors, sinks: dict[str, Any]) -> Tensors:
    """Yields the experts one by one, and sets the sinks aside.

    vLLM copies this model's stacked experts and sinks without a weight loader, so a reload would drop them.
    """
    for name, tensor in tensors:
        if name.endswith(".sinks"):
            sinks[name] = tensor
        elif ".experts." in name:
            for index, expert in enumerate(tensor):
                yield name.replace(".experts.", f".experts.{index}."), expert
        else:
            yield name, tensor
