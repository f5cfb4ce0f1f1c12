"""The portable half of a `.fsl` file. `docs/fsl-format.md` defines the format."""
