"""Prepares items as a model expects: by its own processor, or else by what its inputs suggest."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.artifacts.timm_resnets import timm_config
from qbench.workloads import Feed
from qbench.workloads.items.sentence_modules import SentenceSettings
from qbench.workloads.text.tokens import max_positions
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.models import refusal
from qbench_quantizers.checkpoint.tokenizer import read_tokenizer
from qbench_quantizers.onnx.running.feeds import Normalization, Pixels
from qbench_quantizers.onnx.running.signature import Port

_NO_LIMIT = 1 << 20  # a tokenizer that knows none gives 1e30
_ANY_IMAGES = Port("pixel_values", "float32", (None,) * 4, 1)


class ModelProcessor:
    """A model's `Processor`. `given` came from a function, `config` from transformers, and `ports` from ONNX."""

    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        given: Any = None,
        config: Any = None,
        ports: Sequence[Port] = (),
        vocabulary: int | None = None,
        sentence: SentenceSettings | None = None,
    ) -> None:
        self.folder, self._trust_remote_code, self._given = folder, trust_remote_code, given
        self.sentence = sentence or SentenceSettings()
        self._config, self._ports = config, ports
        self._vocabulary = vocabulary or getattr(config, "vocab_size", None)
        self.notices: list[str] = []

    def pixels(self, image: Any) -> NDArray[Any]:
        return self._pixels(image.convert("RGB"))

    def tokens(self, text: str) -> Feed:
        text = self.sentence.prompt + text
        text = text.lower() if self.sentence.lower_case else text
        limit = min(self.sentence.max_tokens or self._tokenizer.model_max_length, self._positions or _NO_LIMIT)
        options: dict[str, Any] = {"truncation": True, "max_length": limit} if limit < _NO_LIMIT else {}
        if self._fixed_length:
            options = {"truncation": True, "max_length": self._fixed_length, "padding": "max_length"}
        feed = {name: np.array([ids], np.int64) for name, ids in self._tokenizer(text, **options).items()}
        if not feed["input_ids"].size:
            raise QbenchError("a text is empty, and the tokenizer makes no token of it. Remove it.")
        if self._vocabulary and feed["input_ids"].max() >= self._vocabulary:
            raise QbenchError(f"the tokenizer has more than the model's {self._vocabulary} tokens. Give it its own.")
        return feed

    def prompt_tokens(self) -> int:
        """How many of each text's first tokens belong to the checkpoint's prompt, or stand before it."""
        if not self.sentence.prompt:
            return 0
        feed = self.tokens("")
        ids = feed["input_ids"][feed["attention_mask"] != 0] if "attention_mask" in feed else feed["input_ids"][0]
        return len(ids) - (int(ids[-1]) in self._tokenizer.all_special_ids)

    def pad_id(self) -> int:
        """The tokenizer's padding token, or else an id that no text has."""
        with suppress(QbenchError):  # a model that is only timed needs no tokenizer
            if self._tokenizer.pad_token_id is not None:
                return int(self._tokenizer.pad_token_id)
        return -1

    def random_tokens(self, count: int, rng: np.random.Generator) -> Feed:
        count = self._fixed_length or min(count, self._positions or count)
        ids = rng.integers(0, self._vocabulary or len(self._tokenizer), (1, count))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    @cached_property
    def _positions(self) -> int | None:
        limit = max_positions(self._config) if hasattr(self._config, "get_text_config") else None
        # RoBERTa and its kin count positions from after their padding token.
        return limit - 2 if limit in (514, 1026, 4098, 8194) else limit

    @cached_property
    def _fixed_length(self) -> int | None:
        lengths = (port.shape[1] for port in self._ports if port.shape and len(port.shape) == 2)
        return next((length for length in lengths if isinstance(length, int)), None)

    @cached_property
    def _tokenizer(self) -> Any:
        if self._given is not None:
            return self._given
        remedy = "Save one beside the model, or name a folder or a hub id as its `processor`"
        return read_tokenizer(self.folder, self._trust_remote_code, remedy)[0]

    @cached_property
    def _pixels(self) -> Callable[[Any], NDArray[Any]]:
        processor = self._given
        if processor is None and (self.folder / "preprocessor_config.json").is_file():
            processor = self._image_processor()
        if hasattr(processor, "preprocess"):
            return lambda image: np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0])
        if processor is not None:
            return lambda image: np.asarray(processor(image))
        if (timm := timm_config(self.folder)) is not None:
            settings = timm["pretrained_cfg"]
            port = Port("pixel_values", "float32", (None, *settings["input_size"]), 1)
            moments = Normalization(tuple(settings["mean"]), tuple(settings["std"]))
            return Pixels(port, moments, settings.get("crop_pct"), settings.get("interpolation"))
        port = self._ports[0] if self._ports else _ANY_IMAGES
        if isinstance(side := getattr(self._config, "image_size", None), int):
            port = Port(port.name, port.type, (None, getattr(self._config, "num_channels", 3), side, side), 1)
        pixels = Pixels(port, Normalization())
        self.notices.append(f"It has no image processor, so images are {pixels}. `processor` can name another.")
        return pixels

    def _image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        try:
            # Not torchvision's, where that is installed: the two resize differently.
            return AutoImageProcessor.from_pretrained(
                self.folder, backend="pil", trust_remote_code=self._trust_remote_code
            )
        except (OSError, ValueError, ImportError) as error:
            raise refusal(error, "its image processor cannot be loaded") from None
