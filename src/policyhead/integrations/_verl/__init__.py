"""The parts of the verl plug-in. They import verl, so only `integrations/verl.py` imports them."""
