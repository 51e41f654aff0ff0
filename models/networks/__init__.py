"""What a student or a patch-wise teacher is made of: the `Network` interface, and the transformer."""
