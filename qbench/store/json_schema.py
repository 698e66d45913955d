"""The JSON Schema of results.json. Run this module to print it."""

import json
from typing import Any

from qbench.store.results import FORMAT_VERSION, Results


def json_schema() -> dict[str, Any]:
    schema = Results.model_json_schema()
    schema["properties"]["format_version"] = {"const": FORMAT_VERSION, "type": "integer"}
    schema["required"] = ["format_version", *schema["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "qbench results"}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
