"""Arrow's IPC files, as Hugging Face `datasets` saves them."""
