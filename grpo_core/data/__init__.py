"""From files as people save them to tokenized rows, split into training and evaluation."""
