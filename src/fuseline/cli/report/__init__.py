"""What `fuseline explain` found, and its two forms: a summary in text, and a page."""
