"""Fine-tuning without an option file or BasicSR: what `adllie finetune` runs."""
