"""`.fsl` files, and the disk cache that is made of them. `docs/fsl-format.md` defines the format."""
