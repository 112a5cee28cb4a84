"""Rewrites the table of config defaults from the installed transformers.

python tools/config_defaults.py
"""

import inspect
import json
import sys
from pathlib import Path

import transformers

TABLE = Path(__file__).parent.parent / "src/tensordiff/_conventions/config_defaults.json"
LONGEST = 120  # characters; a longer default counts as one that is computed
OF_EVERY_CONFIG = transformers.PreTrainedConfig().to_dict()


def defaults_of(config):
    """A default that the class computes from other settings is left out."""
    declared = inspect.signature(type(config).__init__).parameters
    table = {}
    for key, value in json.loads(config.to_json_string(use_diff=False)).items():
        part = getattr(config, key, None)
        is_computed = key not in declared or (declared[key].default is None and value is not None)
        if isinstance(part, transformers.PreTrainedConfig):
            is_listed = part.model_type in transformers.CONFIG_MAPPING
            table[key] = {"model_type": part.model_type} if is_listed else defaults_of(part)
        elif key == "rope_parameters":
            table[key] = value
        elif key in OF_EVERY_CONFIG:
            table |= (
                {key: value} if isinstance(value, bool) and value != OF_EVERY_CONFIG[key] else {}
            )
        elif not is_computed and len(json.dumps(value)) <= LONGEST:
            table[key] = value
    return table


def main():
    transformers.logging.set_verbosity_error()
    lines = []
    for name in sorted(transformers.CONFIG_MAPPING.keys()):
        try:
            table = defaults_of(transformers.CONFIG_MAPPING[name]())
        except Exception as error:  # some need arguments, or another library
            print(f"left out {name}: {type(error).__name__}", file=sys.stderr)
            continue
        lines.append(
            f"{json.dumps(name)}:{json.dumps(table, separators=(',', ':'), sort_keys=True)}"
        )
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{len(lines)} kinds of model, from transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
