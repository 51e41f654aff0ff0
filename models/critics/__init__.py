"""What compares samples with real images during fine-tuning."""
