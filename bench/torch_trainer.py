"""The training peer. For each line that it reads, it times some steps and prints one of JSON."""

import json
import resource
import sys
import time
from typing import Any

import peft
import torch
import transformers
from harness import mebibytes

WARM_UP_STEPS = 2


def load(name: str, rank: int) -> Any:
    """A config file gives random weights."""
    models: Any = transformers.AutoModelForCausalLM
    if name.endswith(".json"):
        model = models.from_config(transformers.AutoConfig.from_pretrained(name)).float()
    else:
        model = models.from_pretrained(name, dtype=torch.float32)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    return model.train()


def serve(
    model: str, lora: int, batch: int, seq: int, steps: int, threads: int, bf16: bool, mode: str
) -> None:
    torch.set_num_threads(threads)
    network = load(model, lora)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, betas=(0.9, 0.95), fused=True)
    call = torch.compile(network) if mode == "compiled" else network

    def step_ms() -> float:
        began = time.perf_counter()
        ids = torch.randint(network.config.vocab_size, (batch, seq))
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bf16):
            loss = call(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return (time.perf_counter() - began) * 1e3

    for _ in range(WARM_UP_STEPS):
        step_ms()
    for _ in sys.stdin:
        times = [step_ms() for _ in range(steps)]
        peak = mebibytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(json.dumps({"ms": times, "peak_mib": peak, "version": torch.__version__}), flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
