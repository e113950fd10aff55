"""Sessions in one folder per day, laid out as Transformers4Rec has them."""
