"""Other people's trainers. Users need only `policyhead.patch`, and the verl plug-in."""
