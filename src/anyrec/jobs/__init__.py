"""The jobs behind `pack` and `convert`: their inputs, shards, commit and upload."""
