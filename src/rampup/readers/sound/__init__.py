"""Sound files, and the transcripts that go with them."""
