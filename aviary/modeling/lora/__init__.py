"""PEFT LoRA adapters."""
