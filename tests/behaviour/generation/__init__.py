"""The stock `generate` of transformers, through a graphed model."""
