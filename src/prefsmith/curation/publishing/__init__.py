"""`push`: uploads a model or a data set to the Hugging Face Hub."""
