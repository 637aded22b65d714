"""Drop-in replacements for other libraries' functions. Import the module that you need."""
