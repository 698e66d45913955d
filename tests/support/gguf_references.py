"""Tiny GGUF files that stand as a suite's model, and edited copies of them."""

from pathlib import Path

from chat_models import chat_model, chat_tokenizer
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.conversion.convert import convert
from runtime_suites import require_llama_cpp_python


def chat_file(folder, type="f32", name="ref", **overrides) -> Path:
    """A tiny chat model as NAME.gguf, with its checkpoint beside it in NAME/."""
    require_llama_cpp_python()
    chat_model(**overrides).save_pretrained(checkpoint := Path(folder, name))
    chat_tokenizer(bos="added").save_pretrained(checkpoint)
    convert(checkpoint, file := Path(folder, f"{name}.gguf"), type)
    return file


def edited(source, name, metadata=(), tensors=()) -> Path:
    """A copy with other metadata, or other tensors as {name: (TensorInfo, bytes)}. None removes either."""
    file, out = open_model(source), Path(source).with_name(name)
    keys = {key: value for key, value in (dict(file.metadata.raw) | dict(metadata)).items() if value is not None}
    parts = {key: (tensor, tensor.read()) for key, tensor in file.tensors.items()} | dict(tensors)
    write_file(out, keys, [part[0] for part in parts.values() if part], lambda tensor: [parts[tensor.name][1]])
    return out
