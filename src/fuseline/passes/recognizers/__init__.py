"""The rules that find spelled-out composites, a file per composite. Each lists its own in `RULES`."""
