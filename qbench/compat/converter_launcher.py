"""Runs llama.cpp's converter on transformers 5, as `python converter_launcher.py SCRIPT CHECKPOINT OPTIONS...`.

The converter is written for transformers 4, whose configs keep every key of config.json. Version 5 moves some, such as
`rotary_pct` and `rope_theta`, and the converter would then fail or take a default. So those are put back. This file
imports nothing of qbench's, because the converter may have a Python of its own.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def with_stored_keys(config: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's table with the stored keys that it lacks, in the configs within it too."""
    inner = (key for key in stored if key.endswith("_config") and isinstance(config.get(key), dict) and stored[key])
    return stored | config | {key: with_stored_keys(config[key], stored[key]) for key in inner}


def main() -> None:
    from transformers import PretrainedConfig

    del sys.argv[0]
    script, checkpoint = sys.argv[:2]
    to_dict = PretrainedConfig.to_dict

    def to_whole_dict(config: Any) -> Any:
        if str(config.name_or_path) != checkpoint:
            return to_dict(config)
        return with_stored_keys(to_dict(config), json.loads(Path(checkpoint, "config.json").read_bytes()))

    PretrainedConfig.to_dict = to_whole_dict
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    sys.path[0] = str(Path(sys.argv[1]).parent)  # the converter finds its modules and vocabularies there
    main()
