"""All that knows transformers, PEFT and the wrappers that spread a model over devices."""
