"""TRL's trainers: their head, their regrouped steps and their distillation."""
