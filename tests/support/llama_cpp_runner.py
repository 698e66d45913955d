"""Token ids and logits from llama.cpp b9222's library, in a process of its own: a file that it dislikes aborts it."""

import ctypes
import json
import subprocess
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_void_p


def llama_logits(file, ids):
    """[len(ids), vocabulary], with a float32 cache."""
    import torch

    return torch.frombuffer(bytearray(_ask(file, ids=list(ids))), dtype=torch.float32).view(len(ids), -1)


def llama_token_ids(file, texts, *, special=True):
    """Each text's ids, with the BOS and EOS that the file calls for. `special` reads "<s>" as that token."""
    return json.loads(_ask(file, texts=list(texts), special=special))


def _ask(file, **request):
    from llama_cpp_reference import llama_program  # the other process has neither pytest nor numpy

    library = next((llama_program("llama-quantize").parents[1] / "lib").glob("libllama.[sd][oy]*"))
    command = [sys.executable, "-S", __file__, library, file]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    return done.stdout


class _Parameters(ctypes.Structure):
    """Room for the parameters of a model or of a context, as 32-bit words."""

    _fields_ = (("words", c_int32 * 64),)


class _Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("tokens", POINTER(c_int32)), ("unset", c_int64 * 4), ("wanted", c_char_p))


# The words that hold these fields of llama.h's structures.
_GPU_LAYERS, _VOCABULARY_ONLY = 4, 16
_CONTEXT, _BATCH, _MICRO_BATCH, _THREADS, _BATCH_THREADS, _FLASH_ATTENTION, _K_TYPE, _V_TYPE = 0, 1, 2, 5, 6, 11, 24, 25


def _answer(library, file, request):
    def call(name, returns, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = returns
        result = function(*arguments)
        assert result is not None or returns is None, f"llama_{name} failed"
        return c_void_p(result) if returns is c_void_p else result

    call("backend_init", None)
    parameters = call("model_default_params", _Parameters)
    parameters.words[_GPU_LAYERS] = 0
    parameters.words[_VOCABULARY_ONLY] |= "texts" in request
    model = call("model_load_from_file", c_void_p, file.encode(), parameters)
    vocabulary = call("model_get_vocab", c_void_p, model)
    if "texts" in request:
        answers = []
        for text in map(str.encode, request["texts"]):
            ids, flags = (c_int32 * (4 * len(text) + 8))(), (c_bool(True), c_bool(request["special"]))
            answers.append(ids[: call("tokenize", c_int32, vocabulary, text, len(text), ids, len(ids), *flags)])
        return json.dumps(answers).encode()

    count, parameters = len(request["ids"]), call("context_default_params", _Parameters)
    settings = dict.fromkeys((_CONTEXT, _BATCH, _MICRO_BATCH), max(count, 32)) | {_THREADS: 1, _BATCH_THREADS: 1}
    for word, value in (settings | dict.fromkeys((_FLASH_ATTENTION, _K_TYPE, _V_TYPE), 0)).items():
        parameters.words[word] = value
    context = call("init_from_model", c_void_p, model, parameters)
    batch = _Batch(count, (c_int32 * count)(*request["ids"]), wanted=b"\1" * count)
    assert call("decode", c_int32, context, batch) == 0
    size = count * call("vocab_n_tokens", c_int32, vocabulary) * ctypes.sizeof(c_float)
    return ctypes.string_at(call("get_logits", c_void_p, context), size)


if __name__ == "__main__":
    sys.stdout.buffer.write(_answer(ctypes.CDLL(sys.argv[1]), sys.argv[2], json.load(sys.stdin)))
