"""Runs TorchScript and fx graphs: as one native call where they can be lowered whole, else as several."""
