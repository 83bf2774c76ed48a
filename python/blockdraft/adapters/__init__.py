"""PEFT LoRA adapters: what one changes, and the folder in which the engine finds it beside its base."""
