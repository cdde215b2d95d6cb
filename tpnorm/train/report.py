"""What the first rank shows and writes."""

import json
import math
from pathlib import Path

from tqdm import tqdm


class Reporter:
    """A progress bar, and one line a step in `metrics.jsonl`. Silent unless `active`."""

    def __init__(self, active: bool, out: Path | None, steps: int) -> None:
        self.active, self.steps = active, steps
        self.bar: tqdm | None = None
        self.path = out / "metrics.jsonl" if active and out is not None else None
        if self.path is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists():
                self.path.replace(self.path.with_name("metrics.previous.jsonl"))
            self.path.touch()

    def say(self, message: str) -> None:
        if self.active:
            tqdm.write(message)

    def record(self, step: int, loss: float, grad_norm: float, tokens_per_second: float) -> None:
        if not self.active:
            return
        if self.path is not None:
            values = {"loss": loss, "grad_norm": grad_norm, "tokens_per_second": tokens_per_second}
            valid = {key: value if math.isfinite(value) else None for key, value in values.items()}
            with self.path.open("a") as file:
                file.write(json.dumps({"step": step, **valid}) + "\n")
        if self.bar is None:
            self.bar = tqdm(total=self.steps, unit="step", mininterval=0.5)
        self.bar.set_postfix_str(f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s", False)
        self.bar.update()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
