"""What a model compiles to, where its time goes, and how large its values can get."""
