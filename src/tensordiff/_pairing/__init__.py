"""From two dumps to pairs: renames, shards, rules, selection and inference."""
