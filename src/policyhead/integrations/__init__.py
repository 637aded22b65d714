"""The head inside other people's models and trainers. Users need only `policyhead.patch`."""
