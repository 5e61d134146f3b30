"""All that touches the user's samples: loading, naming, hashing and explaining them."""
