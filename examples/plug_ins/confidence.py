"""A measurement of how sure a model is of its next token. Quantization noise tends to make it less so."""

from typing import Any

from qbench.backends import Logits
from qbench.measurements import Measurement, MetricSpec


class Confidence(Measurement):
    needs = (Logits,)
    metrics = (MetricSpec("entropy", better="lower", samples="window", unit="nats"),)

    def measure(self, model: Any) -> dict[str, list[float]]:
        import torch  # here, since the parent process imports this file too

        entropies = []
        for ids, scored in zip(self.windows.ids, self.windows.scored, strict=True):
            slices = (torch.as_tensor(part).float() for part in model.logits(ids, 0))
            each = torch.cat([torch.special.entr(part.softmax(1)).sum(1) for part in slices])
            entropies.append(float(each[list(scored)].mean()))
        return {"entropy": entropies}
